#!/bin/sh
# Creates .venv. Usage: make-venv.sh PYTHON [VENV FLAG ...]; an empty PYTHON means the one in .python-version.
set -eu
python=$1
shift
wanted=$(cat .python-version)

# Running it is the only test: pyenv has a shim for every name, whether or not it leads anywhere.
version_of() {
    "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null || true
}

if [ -z "$python" ]; then
    for candidate in "python$wanted" python3 "${PYENV_ROOT:-$HOME/.pyenv}/versions/$wanted"*/bin/python \
        "$(uv python find "$wanted" 2>/dev/null || true)" "/usr/local/bin/python$wanted" "/usr/bin/python$wanted"; do
        if [ "$(version_of "$candidate")" = "$wanted" ]; then
            python=$candidate
            break
        fi
    done
fi
if [ -z "$python" ]; then
    cat >&2 <<END
Python $wanted was not found. It is the newest that ONNX Runtime and TensorRT are built for. Get it with one of:
    uv python install $wanted
    pyenv install $wanted
    sudo apt install python$wanted-venv
Or name any Python from 3.10 to $wanted: make PYTHON=/path/to/python
END
    exit 1
fi

# One that another Python made is of no use. Any other is kept, as it may hold a Jetson's own torch.
if [ -n "$(version_of "$python")" ] && [ "$(version_of .venv/bin/python)" != "$(version_of "$python")" ]; then
    set -- --clear "$@"
fi
"$python" -m venv "$@" .venv
