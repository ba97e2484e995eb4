# The first host is the canary.
cameras:
  hosts:
    gate-north:
    gate-south:
    yard:
      edge_sfda_images: /data/yard
  vars:
    edge_sfda_command: /opt/edge-sfda/bin/edge-sfda
    edge_sfda_model: /opt/edge-sfda/src.pth
    edge_sfda_images: /data/cam
    edge_sfda_runs: /var/lib/edge-sfda/runs
    edge_sfda_environment:
      EDGE_SFDA_TIME_BUDGET: 2h
      EDGE_SFDA_TRT: "true"
    ansible_become: true
    ansible_become_user: edge-sfda
