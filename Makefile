# On a Jetson: make VENV_FLAGS=--system-site-packages, to see JetPack's torch and TensorRT.
VENV_FLAGS ?=
# JetPack's packages belong to the system's Python.
PYTHON ?= $(if $(findstring --system-site-packages,$(VENV_FLAGS)),/usr/bin/python3)
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/edge-sfda demo

test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/.installed: pyproject.toml .python-version
	sh scripts/make-venv.sh "$(PYTHON)" $(VENV_FLAGS)
	$(BIN)/pip install --quiet --no-compile --editable ".[onnxruntime]"
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --no-compile --editable ".[onnxruntime,ultralytics,transformers,dev]"
	touch $@
