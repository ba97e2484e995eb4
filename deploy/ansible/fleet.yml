- name: Adapt, export and promote, on the canary first
  hosts: cameras
  gather_facts: false
  ignore_unreachable: true
  serial: [1, "{{ edge_sfda_batch | default('25%') }}"]
  vars:
    canary: "{{ ansible_play_hosts_all[0] }}"
  tasks:
    - name: Run unless the canary failed
      when: inventory_hostname == canary or hostvars[canary].row.rank | float > 1
      block:
        - name: Start with no answers
          ansible.builtin.set_fact:
            answers: {}

        - name: Run each step
          ansible.builtin.include_tasks: step.yml
          loop: [[adapt, --resume], [export], [promote]]
          loop_control:
            loop_var: step

        - name: Note the result
          vars:
            findings: "{{ answers.adapt.findings }}"
            gain: "{{ findings.candidates | default([]) | selectattr('name', '==', findings.chosen | default('')) | map(attribute='gain') | first | default(0) }}"
          ansible.builtin.set_fact:
            row:
              rank: "{{ 3 + (gain | float) if answers.adapt.verdict == 'adapted' else 2 }}"
              result: "{{ answers.adapt.verdict }}"
              evidence: "{{ '%+.0f%%' | format(100 * (gain | float)) if answers.adapt.verdict == 'adapted' else '' }}"
              current: "{{ answers.promote.current | basename }}{{ ' (pinned)' if answers.promote.pinned | default(false) else '' }}"
              note: "{{ answers.adapt.reasons[0] if answers.promote.changed else answers.promote.reason }}"

      rescue:
        - name: Note the failure
          ansible.builtin.set_fact:
            row:
              rank: 0
              result: "{{ ['adapt', 'export', 'promote'][answers | length] }} failed"
              note: "{{ ansible_failed_result.msg }}"

      always:
        - name: Collect run.json, which holds no pixels
          when: answers.adapt is defined
          ansible.builtin.fetch:
            src: "{{ answers.adapt.run }}/run.json"
            dest: "{{ edge_sfda_results | default(playbook_dir ~ '/results') }}/{{ inventory_hostname }}/{{ answers.adapt.run | basename }}/run.json"
            flat: true
          ignore_errors: true

    - name: Note that the host was held back
      when: row is undefined
      ansible.builtin.set_fact:
        row: {rank: 1, result: not run, note: "The canary, {{ canary }}, failed."}

- name: Summarise
  hosts: cameras
  gather_facts: false
  tasks:
    - name: The fleet, worst first
      run_once: true
      ansible.builtin.debug:
        msg: "{{ lookup('ansible.builtin.template', 'table.j2').splitlines() }}"

    - name: Fail wherever a step failed
      when: row.rank | float == 0
      ansible.builtin.fail:
        msg: "{{ row.result }}"
