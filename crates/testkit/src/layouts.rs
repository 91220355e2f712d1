//! The placements of ranks on nodes that tests run in, and ways to make them on one machine.
//!
//! A node is a host name in a UTS namespace. Nodes reach each other over loopback.

use std::fmt;
use std::process::Command;

use crate::jobs::am_root;

/// Which node each rank is on.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Such as `2+2`, for two ranks on each of two nodes.
    pub name: &'static str,
    /// By rank. Nodes are numbered in the order of their first ranks.
    pub nodes: &'static [usize],
}

/// Even, uneven and cyclic placements on 1 to 4 nodes, with 1 to 5 ranks a node.
pub const LAYOUTS: &[Layout] = &[
    Layout { name: "1", nodes: &[0] },
    Layout { name: "5", nodes: &[0, 0, 0, 0, 0] },
    Layout { name: "1+1+1+1", nodes: &[0, 1, 2, 3] },
    Layout { name: "2+1", nodes: &[0, 0, 1] },
    Layout { name: "2+2", nodes: &[0, 0, 1, 1] },
    Layout { name: "2+2+2", nodes: &[0, 0, 1, 1, 2, 2] },
    Layout { name: "4+4", nodes: &[0, 0, 0, 0, 1, 1, 1, 1] },
    Layout { name: "1+5+2+3", nodes: &[0, 1, 1, 1, 1, 1, 2, 2, 3, 3, 3] },
    Layout { name: "2+2 cyclic", nodes: &[0, 1, 0, 1] },
    Layout { name: "3+2+2 cyclic", nodes: &[0, 1, 2, 0, 1, 2, 0] },
];

/// Keeps the traffic between the nodes on this machine.
pub const LOOPBACK: (&str, &str) = ("NCCL_SOCKET_IFNAME", "lo");

/// Whether layouts of several nodes can be made. Records a skip if not.
pub fn available() -> bool {
    am_root()
}

impl Layout {
    /// The one of [`LAYOUTS`] with this name.
    pub fn named(name: &str) -> Self {
        *LAYOUTS.iter().find(|layout| layout.name == name).expect("the table has this layout")
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// How many nodes there are.
    pub fn node_count(&self) -> usize {
        self.nodes.iter().max().map_or(0, |last| last + 1)
    }

    /// Moves the calling thread, and the threads that it starts later, to the node of `rank`.
    pub fn enter_node_of(&self, rank: usize) {
        let name = format!("node{}.test", self.nodes[rank]);
        // SAFETY: a UTS namespace affects only the host name, and `name` has the length given.
        let entered = unsafe {
            libc::unshare(libc::CLONE_NEWUTS) == 0 && libc::sethostname(name.as_ptr().cast(), name.len()) == 0
        };
        assert!(entered, "cannot make a node: {}", std::io::Error::last_os_error());
    }

    /// Adds arguments to `allfold run [FLAGS]` so that it starts the program that follows in this layout.
    pub fn place_ranks<'c>(&self, run: &'c mut Command) -> &'c mut Command {
        let nodes: Vec<String> = self.nodes.iter().map(usize::to_string).collect();
        let script = format!(
            r#"nodes=({}); hostname "node${{nodes[ALLFOLD_RANK]}}.test" && exec "$@""#,
            nodes.join(" ")
        );
        run.args(["-n", &self.size().to_string(), "unshare", "--uts", "bash", "-c", &script, "rank"]);
        run.envs([LOOPBACK])
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
