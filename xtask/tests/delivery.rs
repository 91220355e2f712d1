//! What an administrator and a developer get: packages, a prefix that moves, a git URL and the playbook.

use std::path::Path;
use std::process::Command;

use allfold_testkit::jobs::{am_root, slurm};
use allfold_testkit::{have, package, prefix, stdout_of, workspace};
use tempfile::TempDir;

/// Gives the rest of a script a system of its own to install into.
const SANDBOX: &str = r#"
    mkdir layers; mount -t tmpfs layers layers
    for folder in usr etc var opt; do
        mkdir layers/$folder layers/$folder.work
        mount -t overlay overlay -o lowerdir=/$folder,upperdir=layers/$folder,workdir=layers/$folder.work /$folder
    done"#;

fn bash(folder: &TempDir, script: &str, argument: &Path) -> Command {
    let mut command = Command::new("bash");
    command
        .args(["-euo", "pipefail", "-c", script, "script"])
        .arg(argument)
        .current_dir(folder)
        .env("ALLFOLD_DEVICE", "cpu");
    command
}

fn sandboxed(inner: &Command) -> Command {
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-ec", &format!("{SANDBOX}\nexec \"$@\""), "sandbox"])
        .arg(inner.get_program())
        .args(inner.get_args());
    command
        .envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .current_dir(inner.get_current_dir().unwrap());
    command
}

#[test]
fn the_deb_installs_runs_and_goes() {
    let Some(deb) = package(".deb").filter(|_| am_root()) else { return };
    let script = r#"dpkg --install "$1"; /usr/bin/allfold check; zcat -f /usr/share/man/man1/allfold-hpl.1*
                    . /usr/share/bash-completion/completions/allfold; complete -p allfold
                    pkg-config --exists allfold-shmem; dpkg --purge allfold; test ! -e /usr/lib/allfold"#;
    let folder = TempDir::new().unwrap();
    let said = stdout_of(&mut sandboxed(&bash(&folder, script, &deb)));
    assert!(
        said.contains("checks passed") && said.contains("each\\-node") && said.contains("-F _allfold"),
        "{said}"
    );
}

#[test]
fn every_package_needs_no_glibc_after_2_28() {
    let unpackers = [
        (".deb", r#"dpkg-deb -x "$1" ."#),
        (".rpm", r#"rpm2cpio "$1" | cpio -id --quiet"#),
        (".tar.gz", r#"tar xf "$1""#),
    ];
    for (ending, unpack) in unpackers {
        let Some(file) = package(ending) else { return };
        let script =
            format!("{unpack}; objdump -T */bin/allfold */lib/allfold/lib/*.so.*; */bin/allfold --version");
        let symbols = stdout_of(&mut bash(&TempDir::new().unwrap(), &script, &file));
        let minor =
            |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse::<u32>().unwrap();
        assert!(
            symbols.split("GLIBC_2.").skip(1).map(minor).max().unwrap() <= 28
                && symbols.contains("ncclAllReduce")
        );
    }
}

#[test]
fn a_moved_prefix_serves_cmake_pkg_config_and_modules() {
    let Some(prefix) = prefix().filter(|_| have(&["cmake", "pkg-config", "modulecmd"])) else { return };
    let folder = TempDir::new().unwrap();
    let source = "#include <nccl.h>\n#include <shmem.h>\n#include <stdio.h>\nint main(void) {\n\
        static ncclUniqueId id; ncclComm_t comm; int one = 1; shmem_init(); if (!shmem_my_pe()) ncclGetUniqueId(&id);\n\
        shmem_broadcastmem(SHMEM_TEAM_WORLD, &id, &id, sizeof id, 0); ncclCommInitRank(&comm, shmem_n_pes(), id, shmem_my_pe());\n\
        ncclAllReduce(&one, &one, 1, ncclInt, ncclSum, comm, 0); printf(\"sum %d\\n\", one); shmem_finalize(); }\n";
    let project = "cmake_minimum_required(VERSION 3.16)\nproject(consumer C)\nfind_package(allfold 0.1 REQUIRED)\n\
        add_executable(consumer consumer.c)\ntarget_link_libraries(consumer allfold::nccl allfold::shmem)\n\
        foreach(name rccl rocshmem pxgemm)\n  get_target_property(file allfold::${name} IMPORTED_LOCATION)\n  file(SIZE ${file} size)\nendforeach()\n";
    std::fs::write(folder.path().join("consumer.c"), source).unwrap();
    std::fs::write(folder.path().join("CMakeLists.txt"), project).unwrap();
    let script = r#"cp -a "$1" moved
        eval "$(MODULEPATH=$PWD/moved/share/allfold/modulefiles modulecmd bash load allfold allfold-drop-in)"
        test $(command -v oshrun) = $PWD/moved/lib/allfold/bin/oshrun; unset LD_LIBRARY_PATH LIBRARY_PATH CPATH
        cmake -B build >&2; cmake --build build >&2; cc consumer.c $(pkg-config --cflags --libs allfold-nccl allfold-shmem)
        for program in build/consumer ./a.out; do ldd $program | grep -c "$PWD/moved"; oshrun -np 2 $program; done"#;
    assert_eq!(stdout_of(&mut bash(&folder, script, &prefix)), "2\nsum 2\nsum 2\n".repeat(2));
}

#[test]
fn the_playbook_rolls_out_once_and_then_changes_nothing() {
    let Some((deb, tarball)) =
        package(".deb").zip(package(".tar.gz")).filter(|_| have(&["ansible-playbook"]))
    else {
        return;
    };
    // The nodes have no init system, so this `systemctl` restarts their daemons itself.
    let script = r#"
        mkdir bin; PATH=$PWD/bin:$PATH
        cat >bin/systemctl <<'END'
#!/bin/sh
host=$(hostname -s); echo "$2 on $host" >>"$RESTARTS"
test $2 = slurmd && name=slurmd-$host options="-N $host" || name=$2
old=$(cat /run/$name.pid); kill $old; for turn in $(seq 300); do test -e /proc/$old/fd/0 && sleep 0.1; done
exec $2 $options </dev/null >/dev/null 2>&1
END
        for host in login node1 node2; do
            printf '#!/bin/sh\nexec nsenter -t %s -n -u -i -m /usr/bin/python3 "$@"\n' $(</run/hosts/$host) >bin/$host
            group=slurm_node; test $host != login || group=slurm_control_node
            printf '[%s]\n%s ansible_connection=local ansible_become=false ansible_python_interpreter=%s\n' $group $host $PWD/bin/$host
        done >inventory
        printf '[login_node]\nlogin\n' >>inventory; chmod +x bin/*
        export RESTARTS=$PWD/restarts LC_ALL=C.UTF-8 ANSIBLE_PIPELINING=true ANSIBLE_GATHERING=smart ANSIBLE_GATHER_SUBSET=min
        play() { ansible-playbook --forks 1 -i inventory "$PLAYBOOK" -e slurm_conf=$SLURM_CONF -e allfold_package="$@" </dev/null 2>&1 | cat; }
        export ALLFOLD_TEST_RATES=healthy
        play "$1"; echo AGAIN; play "$1" -e allfold_records=$PWD/second; echo AGAIN
        ALLFOLD_TEST_RATES=memory:node2=0.8 play "$2" -e allfold_shared=true -e allfold_records=$PWD/third \
            -e allfold_duration=1 -e allfold_baseline=$(echo $PWD/allfold-records/*.json) || echo REFUSED
        echo AGAIN; sort restarts; scontrol show config | grep ^SelectType; /opt/allfold/bin/allfold --version"#;
    let (Some(mut cluster), folder) = (slurm(2, script), TempDir::new().unwrap()) else { return };
    cluster
        .args([deb, tarball])
        .env("PLAYBOOK", workspace().join("deploy/ansible/allfold.yml"))
        .current_dir(&folder);
    let said = stdout_of(&mut sandboxed(&cluster));
    let [first, second, shared, after] = said.split("AGAIN\n").collect::<Vec<_>>()[..] else {
        panic!("{said}")
    };
    assert!([first, second].iter().all(|run| run.contains("2 ranks on 2 nodes. All ")), "{said}");
    assert!(shared.contains("slower than the baseline on node2") && shared.ends_with("REFUSED\n"), "{said}");
    for (records, passed) in [("allfold-records", true), ("third", false)] {
        let mut files: Vec<_> =
            folder.path().join(records).read_dir().unwrap().map(|it| it.unwrap().path()).collect();
        files.sort();
        let [page, record] = [0, 1].map(|index| std::fs::read_to_string(&files[index]).unwrap());
        assert!(page.starts_with("<!DOCTYPE html>") && page.ends_with("</html>\n"), "{page}");
        assert!(record.starts_with("{\n  \"format\": "), "{record}");
        let record: serde_json::Value = serde_json::from_str(&record).unwrap();
        assert!(record["passed"] == passed && record["burn_in"].is_null() == passed, "{record}");
    }
    assert_eq!([first, second].map(|run| run.matches("changed=0 ").count()), [0, 3], "{said}");
    assert!(
        after.starts_with("slurmctld on login\nslurmd on node1\nslurmd on node2\nSelectType")
            && after.contains("= CR_CORE\n"),
        "{after}"
    );
}
