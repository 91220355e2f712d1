//! `allfold hpl-mxp`.

use allfold_testkit::gpu::Hardware;

use crate::Folder;

const MXP_DAT: &str = "HPL-MxP.out, 6, 2, 300 64, 1, 32, 1, 2, 1, 16.0, 1, 4";

#[test]
fn it_reads_rochpl_mxps_file_and_writes_its_lines() {
    let folder = Folder::new().with_dat(MXP_DAT);
    let report =
        folder.run("./allfold hpl-mxp HPL.dat --matrix dominant --write-dat saved.dat").ending(0).stdout;
    let starting = |start: &'static str| report.lines().filter(move |line| line.starts_with(start));
    let results: Vec<&str> = starting("WC4").collect();
    assert!(
        results[0].starts_with("WC4              300    32     2     1  ") && results[0].len() == 80,
        "{report}"
    );
    assert!(
        results.len() == 2
            && starting("||Ax-b||_oo/").filter(|line| line.ends_with(" ...... PASSED")).count() == 2
    );
    assert!(
        starting("Matrix : diagonally dominant").count() == 1 && starting("GMRES iterations: ").count() == 2,
        "{report}"
    );

    let plan = folder.run("./allfold hpl-mxp saved.dat --dry-run --json").ending(0).json();
    assert_eq!([&plan["n"], &plan["grids"]].map(ToString::to_string), ["[300,64]", "[[2,1]]"]);
    folder.run("./allfold hpl saved.dat").ending(2).saying("use `allfold hpl-mxp`");
    folder.run("./xhpl").ending(2).saying("use `allfold hpl-mxp`");
    folder
        .run("./allfold hpl --n 9 --dry-run --write-dat hpl.dat && ./allfold hpl-mxp hpl.dat")
        .ending(2)
        .saying("use `allfold hpl`");
}

#[test]
fn the_same_memory_holds_twice_the_elements() {
    let order = |command: &str| {
        let script = format!("./allfold {command} --memory 2G --grid 1x2 --nb 64 --dry-run --json");
        Folder::new().run(&script).ending(0).json()["n"][0].as_f64().unwrap()
    };
    assert!((1.39..1.43).contains(&(order("hpl-mxp") / order("hpl"))));
    Folder::new().run("./allfold hpl-mxp --n 2000000000").ending(2).saying("the largest N that fits is");
}

#[test]
fn xhpl_takes_rochpls_flags_without_a_file() {
    let run = &Folder::new().run("./xhpl -P 2 -Q 1 -N 90 --NB 16 --json").ending(0).json()["runs"][0];
    assert_eq!(["p", "q", "n", "nb"].map(|key| run[key].as_u64().unwrap()), [2, 1, 90, 16]);
    Folder::new().run("./xhpl -P 2 -N 90").ending(2).saying("-Q");
}

/// Without `hardware`, on CPUs.
fn grids_pass(hardware: Option<Hardware>, grids: &[&str], [n, nb]: [usize; 2], most_iterations: u64) {
    for grid in grids {
        // Neither benchmark may emulate FP64.
        let script =
            format!("ALLFOLD_FP64=emulated ./allfold hpl-mxp --n {n} --nb {nb} --grid {grid} --json");
        let ran = hardware
            .map_or_else(|| Some(Folder::new().run(&script)), |gpu| Folder::new().run_on(gpu, &script));
        let Some(ran) = ran else { return };
        let run = &ran.ending(0).json()["runs"][0];
        assert!(
            run["passed"] == true && (2..=most_iterations).contains(&run["iterations"].as_u64().unwrap()),
            "{run}"
        );
        assert!(run["lu_gflops"].as_f64() > run["gflops"].as_f64(), "{run}");
    }
}

#[test]
fn on_cpus() {
    grids_pass(None, &["1x1", "3x3"], [500, 48], 3);
}

#[test]
fn simulated_gpu() {
    grids_pass(Some(Hardware::Simulated), &["1x1", "1x2", "3x3"], [230, 40], 5);
    grids_pass(Some(Hardware::SimulatedHip), &["2x1"], [310, 280], 5);
}

#[test]
fn real_gpu() {
    grids_pass(Some(Hardware::Real), &["1x1", "2x2"], [10_001, 1024], 5);
}
