# Installs allfold on a running Slurm cluster of the Debian or RHEL family, checks every idle node, and
# fetches the record of that check. It fails if a node is an outlier.
#
#     ansible-playbook -i inventory allfold.yml -e allfold_package=$PWD/allfold_0.1.0_amd64.deb
#
#   allfold_package   a .deb or an .rpm, which goes on every host; or the tarball, which goes in allfold_prefix
#   allfold_prefix    the tarball's place (/opt/allfold)
#   allfold_shared    true if all hosts share that folder, so that only one unpacks it (false)
#   slurm_conf        Slurm's configuration (/etc/slurm/slurm.conf)
#   allfold_records   the folder on this machine that gets the check's page and JSON (./allfold-records)
#   allfold_duration  how long to burn in, such as 8h (no burn-in)
#   allfold_baseline  an earlier record's JSON on this machine, to compare with (none)
#   allfold_tasks     srun's flags for the tasks of a node. With GPUs, start one task for each (--ntasks-per-node=1)

- name: Check that the roll-out can work
  hosts: slurm_control_node[0]
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Check the package
      ansible.builtin.assert:
        that: allfold_package | default('') is search('[.](deb|rpm|tar[.]gz)$') and allfold_package is file
        fail_msg: allfold_package must be the path of a .deb, an .rpm or a .tar.gz from `cargo xtask package`
        quiet: true

    - name: Check that Slurm is running
      ansible.builtin.command: scontrol ping
      register: ping
      changed_when: false
      failed_when: "' UP' not in ping.stdout"
      check_mode: false

    # Slurm drops every job when it restarts with another SelectType.
    - name: Check that no job would be lost
      ansible.builtin.shell: scontrol show config | grep -q '^SelectType *= select/cons_tres' || squeue --all --noheader
      register: endangered
      changed_when: false
      failed_when: endangered.rc != 0 or endangered.stdout != ''
      check_mode: false

- name: Install allfold
  hosts: slurm_control_node:slurm_node:login_node
  become: true
  any_errors_fatal: true
  vars:
    debian: "{{ ansible_facts.os_family == 'Debian' }}"
    libraries: "{{ ['libpmix2', 'libucx0'] if debian else ['pmix', 'ucx', 'ucx-ib'] }}"
    tarball: "{{ allfold_package is search('[.]tar[.]gz$') }}"
    prefix: "{{ allfold_prefix | default('/opt/allfold') }}"
    unpacks: "{{ tarball and (not allfold_shared | default(false) | bool or inventory_hostname == ansible_play_hosts[0]) }}"
    kept: /var/cache/allfold/{{ allfold_package | basename }}
    conf: "{{ slurm_conf | default('/etc/slurm/slurm.conf') }}"
  tasks:
    - name: Check the system's family
      ansible.builtin.assert:
        that:
          - ansible_facts.os_family in ['Debian', 'RedHat']
          - tarball or allfold_package is search('[.]deb$' if debian else '[.]rpm$')
        fail_msg: "{{ allfold_package | basename }} does not install on {{ ansible_facts.distribution }}"
        quiet: true

    - name: Install PMIx and UCX with apt
      when: debian
      block:
        - name: Install from the lists at hand
          ansible.builtin.apt:
            name: "{{ libraries }}"
      rescue:
        - name: Install from new lists
          ansible.builtin.apt:
            name: "{{ libraries }}"
            update_cache: true

    - name: Install PMIx and UCX with dnf
      ansible.builtin.dnf:
        name: "{{ libraries }}"
      when: not debian

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ allfold_package }}"
        dest: "{{ kept | dirname }}/"
        mode: "0644"
      when: unpacks or not tarball

    - name: Install the .deb
      ansible.builtin.apt:
        deb: "{{ kept }}"
      when: debian and not tarball and not ansible_check_mode

    - name: Install the .rpm
      ansible.builtin.dnf:
        name: "{{ kept }}"
        disable_gpg_check: true
      when: not debian and not tarball and not ansible_check_mode

    - name: Make the tarball's folder
      ansible.builtin.file:
        path: "{{ prefix }}"
        state: directory
        mode: "0755"
      when: unpacks

    - name: Unpack the tarball
      ansible.builtin.unarchive:
        src: "{{ kept }}"
        remote_src: true
        dest: "{{ prefix }}"
        extra_opts: [--strip-components=1]
      when: unpacks and not ansible_check_mode

    - name: Put the tarball's command on the path
      ansible.builtin.file:
        src: "{{ prefix }}/bin/allfold"
        dest: /usr/local/bin/allfold
        state: link
      when: tarball and not ansible_check_mode

    # A host without the file fetches it from the controller.
    - name: Read Slurm's configuration
      ansible.builtin.slurp:
        src: "{{ conf }}"
      register: old
      failed_when: old.content is undefined and inventory_hostname in groups.slurm_control_node

    # Other parameters stay, and so does the "_Memory" of CR_CPU_Memory or CR_Memory.
    - name: Allocate by core
      vars:
        before: "{{ old.content | b64decode | regex_findall('(?im)^\\s*SelectTypeParameters\\s*=\\s*([^\\s#]+)') | last | default('') }}"
        unit: CR_Core{{ '_Memory' if before is search('(?i)CR_(\\w+_)?Memory') else '' }}
        others: "{{ before.split(',') | select | reject('match', '(?i)CR_(Core|CPU|Socket|Memory)(_Memory)?$') | list }}"
      ansible.builtin.lineinfile:
        path: "{{ conf }}"
        regexp: (?i)^\s*{{ item.key }}\s*=
        line: "{{ item.key }}={{ item.value }}"
        backup: true
      loop:
        - { key: SelectType, value: select/cons_tres }
        - { key: SelectTypeParameters, value: "{{ ([unit] + others) | join(',') }}" }
      when: old.content is defined
      register: edited

    # Where hosts share the file, only the first finds anything to change.
    - name: Restart Slurm's daemons if their configuration changed
      ansible.builtin.command: systemctl restart {{ item.daemon }}
      loop:
        - { daemon: slurmctld, group: slurm_control_node }
        - { daemon: slurmd, group: slurm_node }
      when:
        - item.group in group_names
        - ansible_play_hosts | map('extract', hostvars, 'edited') | select('changed') | list | length > 0
      changed_when: true

- name: Check the cluster
  hosts: slurm_control_node[0]
  become: true
  gather_facts: false
  tasks:
    - name: Find the idle nodes of the default partition
      ansible.builtin.shell: sinfo --noheader --Node --states=idle --responding --format='%P %T %N' | awk '$1 ~ /\*$/ && $2 == "idle" { print $3 }'
      register: idle
      until: idle.stdout != ''
      retries: 30
      delay: 2
      changed_when: false
      check_mode: false

    - name: Find how srun can introduce ranks
      ansible.builtin.command: srun --mpi=list
      register: ways
      changed_when: false
      check_mode: false

    # The baseline goes in and the record comes out through srun, so the hosts need no shared folder.
    - name: Run a strict check through srun
      vars:
        srun:
          - srun
          - --mpi={{ 'pmix' if 'pmix' in ways.stdout + ways.stderr else 'pmi2' }}
          - --nodes={{ idle.stdout_lines | length }}
          - --exclusive
          - --immediate=120
          - --kill-on-bad-exit
          - --cpu-bind=none
          - --input=0
        tasks: "{{ (allfold_tasks | default('--ntasks-per-node=1')).split() }}"
        allfold:
          - "{{ '/usr/local/bin' if allfold_package is search('[.]tar[.]gz$') else '/usr/bin' }}/allfold"
          - check
          - --strict
          - --json
          - --report=/dev/stdout
        duration: "{{ ['--duration=' ~ allfold_duration] if allfold_duration is defined else [] }}"
        baseline: "{{ ['--baseline=/dev/stdin'] if allfold_baseline is defined else [] }}"
      ansible.builtin.command:
        argv: "{{ srun + tasks + allfold + duration + baseline }}"
        stdin: "{{ lookup('file', allfold_baseline) | string if allfold_baseline is defined else '' }}"
      register: check
      changed_when: false
      failed_when: false

    - name: Keep the record
      when: not ansible_check_mode
      vars:
        folder: "{{ allfold_records | default(lookup('env', 'PWD') + '/allfold-records') }}"
        parts: "{{ check.stdout.partition('\n<!DOCTYPE html>') | list }}"
        record: "{{ parts[0] | from_json }}"
        stem: "{{ folder }}/check-{{ record.started | replace(':', '') }}"
      block:
        - name: Check that there is a record
          ansible.builtin.assert:
            that: parts[1] != ''
            fail_msg: "{{ check.stderr }}"
            quiet: true

        - name: Make the records' folder
          ansible.builtin.file:
            path: "{{ folder }}"
            state: directory
          delegate_to: localhost
          become: false
          changed_when: false

        - name: Fetch the page and the JSON
          ansible.builtin.copy:
            content: "{{ ((parts[0] if item == 'json' else parts[1][1:] + parts[2]) + '\n') | string }}"
            dest: "{{ stem }}.{{ item }}"
            mode: "0644"
          loop: [html, json]
          delegate_to: localhost
          become: false
          changed_when: false

        - name: Give the verdict
          vars:
            verdict: "{{ record.ranks }} ranks on {{ record.nodes }} nodes. {{ record.verdict }} See {{ stem }}.html"
          ansible.builtin.assert:
            that: check.rc == 0
            success_msg: "{{ verdict }}"
            fail_msg: "{{ verdict }}"
