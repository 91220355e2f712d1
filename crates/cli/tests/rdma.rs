//! The command on real verbs, in an emulated machine with a Soft-RoCE adapter.

use allfold_testkit::{jobs, stdout_of};

/// `job ARGUMENT...` runs the command on two nodes of `RANKS` ranks in all, and prints its status.
const JOB: &str = r#"job() {
    timeout 200 "$0" run -n "${RANKS:-2}" unshare -u sh -c 'hostname node$((ALLFOLD_RANK % 2)); exec "$@"' sh "$0" "$@"
    echo "status $?"
}"#;

/// What each of the `scripts` prints. They run in turn, in one machine.
fn outputs<const N: usize>(scripts: [&str; N]) -> Option<[String; N]> {
    let allfold = env!("CARGO_BIN_EXE_allfold");
    let script = format!("{JOB}\n({})", scripts.join("); echo NEXT; ("));
    // The machine's shell cannot read a quoted line break.
    let script = script.replace("{\n", "{ ").replace('\n', "; ");
    let printed = stdout_of(jobs::soft_roce(allfold)?.args(["sh", "-c", &script, allfold]));
    Some(printed.split("NEXT").map(str::to_owned).collect::<Vec<_>>().try_into().unwrap())
}

#[test]
fn rdma_is_chosen_by_default_and_follows_nccl_s_variables() {
    let Some([default, disabled, tuned, without_ucx, wrong_gid, wrong_class]) = outputs([
        "RANKS=4; job bench all-reduce --min 8 --max 128K --factor 128",
        "export NCCL_IB_DISABLE=1; job bench barrier",
        "export NCCL_IB_HCA=rxe0:1 NCCL_IB_GID_INDEX=1 NCCL_IB_TC=8 NCCL_IB_SL=0; job bench barrier",
        "export UCX_TLS=tcp; job bench barrier",
        "export NCCL_IB_GID_INDEX=9; job bench barrier",
        "export NCCL_IB_TC=high; job bench barrier",
    ]) else {
        return;
    };
    for (printed, network) in [
        (default, "UCX (rxe0:1)"),
        (disabled, "TCP"),
        (tuned, "UCX (rxe0:1)"),
        (without_ucx, "libfabric (verbs;ofi_rxm/rxe0)"),
    ] {
        assert!(printed.contains(network) && printed.contains("status 0"), "{printed}");
        assert!(!printed.contains("WARN") && !printed.contains("tcp/"), "{printed}");
    }
    assert!(wrong_gid.contains("data goes over TCP") && wrong_gid.contains("status 0"), "{wrong_gid}");
    assert!(wrong_class.contains("Invalid value for TRAFFIC_CLASS"), "{wrong_class}");
}

#[test]
fn an_adapter_that_drops_everything_gives_our_own_error() {
    // With this check, UCX drops every datagram on Soft-RoCE.
    let script = "export UCX_UD_VERBS_ETH_DGID_CHECK=y ALLFOLD_TIMEOUT=15; job bench barrier";
    let Some([printed]) = outputs([script]) else { return };
    assert!(printed.contains("has waited 15 s for rank") && printed.contains("status 1\n"), "{printed}");
    assert!(!printed.contains("SIGABRT") && !printed.contains("Assertion"), "{printed}");
}
