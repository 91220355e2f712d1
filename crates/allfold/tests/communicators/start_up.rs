//! Forming jobs: growing, what a rank must know of the others, and a forked child's own job.

use allfold::{Communicator, ErrorKind, UniqueId, with_threads};

use crate::{in_layouts, shared_id, use_once};

#[test]
fn new_ranks_join_a_running_job_on_any_node() {
    in_layouts(&["5", "2+2+2", "3+2+2 cyclic"], &[], |world, _| {
        let (size, id) = (world.size(), shared_id(&world));
        let grown = match world.split((world.rank() < size - 2).then_some(0), 0).unwrap() {
            Some(old) => {
                let too_small = old.grow(Some(&id), 1).unwrap_err();
                let without_id = old.grow(None, size).unwrap_err();
                assert_eq!([too_small.kind(), without_id.kind()], [ErrorKind::InvalidArgument; 2]);
                let grown = old.grow((old.rank() == 1).then_some(&id), size).unwrap();
                use_once(&old);
                grown
            }
            None => Communicator::join(&id, world.rank(), size).unwrap(),
        };
        assert_eq!((grown.rank(), grown.size()), (world.rank(), size));
        use_once(&grown);
    });
}

/// Ranks 0 and 3 exchange a message, two seconds after the others have dropped `world`.
fn exchange_after_the_others_have_gone(world: Communicator) {
    if world.rank().is_multiple_of(3) {
        std::thread::sleep(std::time::Duration::from_secs(2));
        let (peer, mut theirs) = (3 - world.rank(), [9]);
        world.send(&[world.rank() as u8], peer).and_then(|()| world.recv(&mut theirs, peer)).unwrap();
        assert_eq!(theirs, [peer as u8]);
    }
}

#[test]
fn two_ranks_that_have_never_met_can_connect_after_all_others_have_gone() {
    in_layouts(&["2+2+2"], &[], |world, _| exchange_after_the_others_have_gone(world));
}

#[test]
fn an_exit_is_no_death_while_the_helper_thread_holds_the_control_plane() {
    in_layouts(&["2+2+2"], &[], |world, _| {
        // The helper thread holds it like this while it handles a neighbour's goodbye.
        std::mem::forget(allfold_bootstrap::ControlPlane::get().unwrap());
        exchange_after_the_others_have_gone(world);
    });
}

#[test]
fn a_forked_child_starts_a_job_of_its_own_and_leaves_its_parents_alone() {
    in_layouts(&["2+1"], &[], |world, _| {
        use_once(&world);
        // SAFETY: the child uses only allfold and the allocator, and ends without the test harness.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(60);
                drop(world);
                let on_one_node = with_threads(2, |comm| use_once(&comm));
                std::env::set_var("ALLFOLD_TRANSPORT", "ucx");
                let id = &UniqueId::new().unwrap();
                std::thread::scope(|scope| {
                    for rank in 0..2 {
                        scope.spawn(move || use_once(&Communicator::join(id, rank, 2).unwrap()));
                    }
                });
                libc::exit(on_one_node.is_err().into());
            }
            let mut status = -1;
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        use_once(&world);
    });
}
