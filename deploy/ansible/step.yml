- name: edge-sfda {{ step[0] }}
  ansible.builtin.command:
    argv: "{{ [edge_sfda_command | default('edge-sfda')] + step + ['--json'] }}"
    expand_argument_vars: false
  # Paths travel as variables, so that no shell ever reads them.
  environment:
    - EDGE_SFDA_MODEL: "{{ edge_sfda_model }}"
      EDGE_SFDA_IMAGES: "{{ edge_sfda_images }}"
      EDGE_SFDA_RUNS: "{{ edge_sfda_runs }}"
    - "{{ edge_sfda_environment | default({}) }}"
  register: ran
  until: ran.rc | default(0) != 75
  retries: "{{ edge_sfda_retries | default(3) }}"
  delay: "{{ edge_sfda_retry_seconds | default(600) }}"
  ignore_errors: true

- name: Stop if it failed
  when: ran.rc | default(1) != 0
  ansible.builtin.fail:
    msg: "{{ (ran.stdout | from_json).error if (ran.stdout | default('')).startswith('{') else ran.msg }}"

- name: Keep its answer
  ansible.builtin.set_fact:
    answers: "{{ answers | combine({step[0]: ran.stdout | from_json}) }}"
