- name: Prepare the account that fleet.yml runs as
  hosts: cameras
  gather_facts: false
  vars:
    # The inventory names the unprivileged account, and this play needs root.
    ansible_become: true
    ansible_become_user: root
    account: "{{ edge_sfda_user | default('edge-sfda') }}"
  tasks:
    - name: Install acl, through which Ansible hands files to an unprivileged account
      ansible.builtin.apt:
        name: acl
        cache_valid_time: 86400

    - name: Create the groups that own the GPU's device nodes
      ansible.builtin.group:
        name: "{{ item }}"
        system: true
      loop: [video, render]

    - name: Create the account
      ansible.builtin.user:
        name: "{{ account }}"
        system: true
        home: /var/lib/edge-sfda
        create_home: false
        groups: [video, render]
        append: true

    - name: Create its state folder and the workspace
      ansible.builtin.file:
        path: "{{ item }}"
        state: directory
        owner: "{{ account }}"
        # The camera pipeline must reach the current run. Each run guards its own pixels.
        mode: "0755"
      loop: [/var/lib/edge-sfda, "{{ edge_sfda_runs }}"]
