//! The command on real Slurm nodes, each in its own namespaces.

use allfold_testkit::jobs::{Outputs, current_libraries, slurm};
use allfold_testkit::{have, stdout_of};
use serde_json::Value;

/// `allfold` checks, and then solves.
const BOTH: &str = r#"both() { "$@" allfold check --json; "$@" allfold hpl --n 700 --nb 64 --json; }"#;

fn cluster(nodes: usize, script: &str) -> Option<(std::process::Command, tempfile::TempDir)> {
    let folder = tempfile::tempdir().unwrap();
    let mut command = slurm(nodes, &format!("PATH=$(dirname \"$1\"):$PATH\n{BOTH}\n{script}"))?;
    command.args([env!("CARGO_BIN_EXE_allfold"), concat!(env!("CARGO_MANIFEST_DIR"), "/tests")]);
    command.current_dir(&folder).envs([("WITH_SLURM_CPUS", "6"), ("ALLFOLD_TEST_RATES", "healthy")]);
    Some((command, folder))
}

/// The documents that `script` prints, all of which have passed.
fn documents(nodes: usize, script: &str) -> Option<Vec<Value>> {
    let (mut command, _folder) = cluster(nodes, script)?;
    let text = stdout_of(&mut command);
    let documents = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Value>, _>>();
    let documents = documents.unwrap_or_else(|cause| panic!("{cause}: {text}"));
    assert!(documents.iter().all(|document| document["passed"] == true), "{text}");
    Some(documents)
}

/// For a script that runs `both` over `network` once for each of `shapes`, which are ranks and nodes.
fn passes(network: &str, script: &str, shapes: &[[u64; 2]]) {
    let Some(documents) = documents(2, script) else { return };
    assert_eq!(documents.len(), 2 * shapes.len());
    for (pair, &[ranks, nodes]) in documents.chunks(2).zip(shapes) {
        let (check, run) = (&pair[0], &pair[1]["runs"][0]);
        assert!(check["ranks"] == ranks && check["nodes"] == nodes, "{check}");
        assert!(check["transport"].as_str().unwrap().ends_with(network), "{check}");
        assert_eq!(run["p"].as_u64().unwrap() * run["q"].as_u64().unwrap(), ranks);
    }
}

#[test]
fn srun_with_pmix_and_pmi2() {
    passes("TCP (eth0)", "both srun --mpi=pmix -N 2 -n 4; both srun --mpi=pmi2 -N 2", &[[4, 2], [2, 2]]);
}

/// Slurm's PMI-2 library stands in for Cray's. The shell makes PALS the innermost launcher.
#[test]
fn pals_through_its_pmi2_library_and_over_libfabric() {
    let script =
        r#"both srun --mpi=pmi2 -N 2 -n 3 sh -c 'ALLFOLD_NETWORK=ofi PALS_RANKID=$PMI_RANK "$@"; exit' sh"#;
    if allfold_testkit::have_libfabric() {
        passes("/eth0)", script, &[[3, 2]]);
    }
}

#[test]
fn nodes_with_only_ipv6_or_with_an_alias_and_a_second_address() {
    // Only the second IPv4 address, which is an alias's, is on the other node's subnet.
    let script = r#"
        for i in 1 2; do
            on-node node$i "ip address add fd00:78::$i/64 dev eth0 nodad; ip link add link eth0 name v6 type macvlan mode bridge
                            ip address add fd00:79::$i/64 dev v6 nodad; ip link set v6 up
                            ip link add link eth0 name two type macvlan mode bridge; ip address add 10.9$i.0.1/24 dev two
                            ip address add 10.99.0.$i/24 dev two label two:1; ip link set two up"
        done
        for interface in v6 two =two:1; do
            NCCL_SOCKET_IFNAME=$interface srun --mpi=pmi2 -N 2 -n 3 allfold bench all-reduce --max 1M --factor 1024 --json
        done"#;
    let Some(documents) = documents(2, script) else { return };
    let networks: Vec<_> = documents
        .iter()
        .map(|document| document["job"].as_str().unwrap().rsplit(' ').next().unwrap())
        .collect();
    assert_eq!(networks, ["(v6)", "(two:1)", "(two:1)"]);
}

/// Slurm 22.05's tree fence does not wait for other nodes, so addresses are asked for before they exist.
#[test]
fn either_node_may_start_late() {
    let script = r#"
        for late in node1 node2; do
            SLURM_PMIX_FENCE=tree srun --mpi=pmix -N 2 -n 4 \
                sh -c "test \$SLURMD_NODENAME != $late || sleep 3; exec allfold bench barrier --json"
        done"#;
    let Some(documents) = documents(2, script) else { return };
    let jobs: Vec<_> = documents.iter().map(|document| &document["job"]).collect();
    assert_eq!(jobs, ["4 ranks on 2 nodes, over shared memory and TCP (eth0)"; 2]);
}

#[test]
fn mpirun_and_mpiexec() {
    if have(&["mpirun.openmpi", "mpiexec.mpich"]) {
        let script = "both salloc -Q -N 2 -n 2 mpirun.openmpi --bind-to none
                      both mpiexec.mpich -launcher rsh -launcher-exec $(command -v on-node) -hosts node1,node2 -n 3";
        passes("TCP (eth0)", script, &[[2, 2], [3, 2]]);
    }
}

/// Each inner launcher's ranks inherit the variables of an outer one.
#[test]
fn the_innermost_launcher_is_joined() {
    let script = "export SLURM_MPI_TYPE=pmix
        job() { timeout 100 \"$@\" allfold bench barrier --json; }
        job salloc -Q -N 2 -n 4 mpiexec.mpich -n 4
        job srun -n 1 allfold run -n 3
        job allfold run -n 1 srun -N 2 -n 2
        job salloc -Q -N 2 -n 4 srun -N 1 -n 1 srun --overlap --mpi=pmi2 -N 2 -n 4";
    let Some(documents) = have(&["mpiexec.mpich"]).then(|| documents(2, script)).flatten() else { return };
    let jobs: Vec<_> =
        documents.iter().map(|job| job["job"].as_str().unwrap().split(',').next().unwrap()).collect();
    assert_eq!(jobs, ["4 ranks on 2 nodes", "3 ranks on 1 node", "2 ranks on 2 nodes", "4 ranks on 2 nodes"]);
}

#[test]
fn the_shipped_batch_scripts() {
    if have(&["mpirun.openmpi"]) {
        let folder = allfold_testkit::workspace().join("deploy/slurm");
        // Where MPICH is installed too, `mpirun` may be either.
        let script = format!(
            "ln -s $(command -v mpirun.openmpi) mpirun; PATH=$PWD:$PATH
             for way in srun mpirun; do
                 sbatch -Q --wait -N 2 -o $way.out -e errors '{}'/$way.sbatch --n 700 --json || cat errors >&2
                 sed -n '/^{{/,$p' $way.out; grep -q 'ranks on 2 nodes' $way.out; grep -q 'checks passed' $way.out
             done",
            folder.display()
        );
        documents(2, &script).inspect(|documents| assert_eq!(documents.len(), 2));
    }
}

#[test]
fn uneven_nodes_with_a_short_name_and_a_decoy_interface() {
    // Every node prefers the decoy, which leads nowhere: packets to it vanish.
    let script = r#"
        for i in 1 2 3; do
            on-node node$i "ip link add decoy type veth peer name sink; ip address add 10.88.0.$i/24 dev decoy
                            ip link set sink up; ip link set decoy up; ip link set decoy arp off
                            ip link set eth0 down; ip link set eth0 name fabric; ip link set fabric up"
        done
        on-node node2 hostname node2
        printf 'node%s\n' 1 2 2 3 3 3 >hosts
        SLURM_HOSTFILE=hosts srun --mpi=pmix -n 6 -m arbitrary allfold check --json
        SLURM_HOSTFILE=hosts srun --mpi=pmi2 -n 6 -m arbitrary allfold hpl --n 700 --json
        ALLFOLD_NETWORK=ucx NCCL_SOCKET_IFNAME=^decoy srun --mpi=pmi2 -N 3 allfold bench barrier --json"#;
    let Some(documents) = documents(3, script) else { return };
    assert!(documents[0]["nodes"] == 3 && documents[0]["transport"] == "shared memory and TCP (fabric)");
    assert_eq!(documents[2]["job"], "3 ranks on 3 nodes, over UCX (tcp/fabric)");
}

#[test]
fn a_current_ucx_and_pmix() {
    if let Some(libraries) = current_libraries() {
        passes(
            "UCX (tcp/eth0)",
            &format!(
                "both srun --mpi=pmix -N 2 -n 3 env ALLFOLD_NETWORK=ucx LD_LIBRARY_PATH='{}'",
                libraries.display()
            ),
            &[[3, 2]],
        );
    }
}

#[test]
fn check_measures_a_slow_node_and_a_slow_link() {
    // node2 gets a BLAS that sleeps, and node3 a link of 200 Mbit/s.
    let script = r#"
        unset ALLFOLD_TEST_RATES
        blas=$PWD/slow.so
        cc -shared -fPIC -o $blas "$2/faulty_blas.c" -Wl,--no-as-needed -l:libblas.so.3
        on-node node3 tc qdisc add dev eth0 root tbf rate 200mbit burst 256k latency 1s
        srun --mpi=pmix -N 3 sh -c "test \$SLURMD_NODENAME != node2 || export ALLFOLD_BLAS=$blas OPENBLAS_NUM_THREADS=1; exec allfold check --json""#;
    let Some(documents) = documents(3, script) else { return };
    let figures = |name: &str| {
        &documents[0]["rows"].as_array().unwrap().iter().find(|row| row["name"] == name).unwrap()["figures"]
    };
    // These bounds hold however busy the machine is. How the other nodes compare would depend on that.
    let (node, link) = (&figures("gemm on each node")["nodes"][1], &figures("links")["links"][2]);
    assert!(node["host"] == "node2.cluster.test" && node["gflops"].as_f64().unwrap() < 1.0, "{node}");
    assert!(link["from"] == "node3.cluster.test" && link["bandwidth"].as_f64().unwrap() < 0.1, "{link}");
}

#[test]
fn tcp_beside_a_faster_adapter_is_a_warning() {
    // A node claims to have an active InfiniBand port, which UCX will not find.
    let script = r#"
        mkdir -p class/infiniband/mlx5_0/ports/1; echo '4: ACTIVE' >class/infiniband/mlx5_0/ports/1/state
        job() { srun --mpi=pmi2 -N 2 "$@" allfold bench barrier; }
        on-node node1 mount --bind $PWD/class /sys/class; job
        on-node node2 mount --bind $PWD/class /sys/class; job
        job env NCCL_IB_DISABLE=1; job env NCCL_IB_HCA=^mlx5; job env ALLFOLD_NETWORK=tcp"#;
    let Some((mut command, _folder)) = cluster(2, script) else { return };
    let ended = Outputs::of(&mut command);
    let warnings: Vec<_> = ended.stderr.lines().filter(|line| line.contains("data goes over TCP")).collect();
    assert_eq!((warnings.len(), ended.stdout.matches("over TCP (eth0)").count()), (2, 5), "{ended:?}");
    assert!(warnings[0].contains("node2") && warnings[1].contains("Install UCX"), "{ended:?}");
}

#[test]
fn what_is_missing_is_named() {
    let script = r#"
        ! srun --mpi=none -N 2 allfold check
        ! NCCL_SOCKET_IFNAME=ib0 srun --mpi=pmi2 -N 2 allfold check
        mkdir broken; : >broken/libucp.so.0
        ! srun --mpi=pmi2 -N 2 env LD_LIBRARY_PATH=broken ALLFOLD_NETWORK=ucx allfold check
        ! srun --mpi=pmi2 -N 2 sh -c 'test $SLURM_PROCID = 1 || export ALLFOLD_NETWORK=tcp; exec allfold check'
        ! ALLFOLD_TIMEOUT=2 srun --mpi=pmix -N 2 sh -c 'test $SLURM_PROCID = 1 || exec allfold check'
        allfold doctor"#;
    let Some((mut command, _folder)) = cluster(2, script) else { return };
    let ended = Outputs::of(&mut command);
    for words in [
        "use `srun --mpi=pmix`",
        "NCCL_SOCKET_IFNAME=ib0 matches none of",
        "Install libucx0",
        "have different ALLFOLD_NETWORK",
        "start-up gave up on",
    ] {
        assert!(ended.stderr.contains(words), "{words}: {ended:?}");
    }
    assert!(ended.stdout.contains("pmi2 or pmix") && !ended.stdout.contains("checks passed"), "{ended:?}");
}
