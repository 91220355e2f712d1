//! Groups of sends and receives whose other ends come one at a time, in an order that the group cannot know.

use allfold_core::DataType;
use allfold_core::reduce::reference;
use allfold_gpu_coll::Transfer;

use crate::rank::Rank;

/// A message between rank 0 and `peer`. It has the same place in the buffers of both.
#[derive(Clone, Copy)]
struct Message {
    peer: usize,
    is_from_rank_0: bool,
    offset: usize,
    bytes: usize,
}

impl Message {
    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.bytes];
        reference::fill(DataType::U8, self.offset as u64, &mut bytes);
        bytes
    }

    fn end(&self, on: &Rank<'_>) -> Transfer {
        let is_rank_0 = on.comm.rank() == 0;
        Transfer {
            sends: is_rank_0 == self.is_from_rank_0,
            peer: if is_rank_0 { self.peer } else { 0 },
            data: on.addresses()[usize::from(self.is_from_rank_0)] + self.offset as u64,
            count: self.bytes,
            data_type: DataType::U8,
        }
    }
}

fn exchange(on: &Rank<'_>, transfers: &[Transfer]) -> allfold_core::Result<()> {
    // SAFETY: the transfers lie within the rank's buffers.
    unsafe { on.device().exchange(transfers, on.streams[0].as_raw()) }
}

/// Rank 0 has one group, in a graph, with messages of `lengths` to and from each of `peers`. Those take turns,
/// in that order, and each finishes a message before it begins the next.
fn one_at_a_time(on: &Rank<'_>, peers: &[usize], lengths: &[usize]) {
    let (rank, stream, mut messages, mut offset) = (on.comm.rank(), on.streams[0].raw(), Vec::new(), 0);
    for &peer in peers {
        for &bytes in lengths {
            messages.extend([true, false].map(|is_from_rank_0| Message {
                peer,
                is_from_rank_0,
                offset,
                bytes,
            }));
            offset += bytes + 1;
        }
    }
    messages.retain(|message| rank == 0 || rank == message.peer);
    let ends: Vec<Transfer> = messages.iter().map(|message| message.end(on)).collect();
    let graph = (rank == 0).then(|| stream.capture(|| exchange(on, &ends)).unwrap());
    for _ in 0..2 {
        for (message, end) in messages.iter().zip(&ends) {
            on.write(end.data, &if end.sends { message.contents() } else { vec![0xee; message.bytes] });
        }
        if let Some(graph) = &graph {
            // SAFETY: the buffers and the communicator are still there.
            unsafe { graph.launch(stream) }.unwrap();
        }
        for &peer in peers {
            if rank == peer {
                ends.iter().for_each(|&end| exchange(on, &[end]).unwrap());
                on.on_gpu.synchronize(&on.streams[0]).unwrap();
            }
            on.comm.barrier().unwrap();
        }
        for (message, end) in messages.iter().zip(&ends) {
            assert!(
                on.read(end.data, message.bytes) == message.contents(),
                "rank {rank}, at {}",
                message.offset
            );
        }
        on.comm.barrier().unwrap();
    }
}

/// More messages for each peer than one launch has in its arguments, or than one launch stores.
pub(crate) fn many_messages(on: &Rank<'_>) {
    let mut lengths: Vec<usize> = (0..36).map(|index| index * index * 37 % 3001).collect();
    lengths.extend([700_000, 256 << 10, 5]);
    for peers in [[1, 2], [2, 1]] {
        one_at_a_time(on, &peers, &lengths);
    }
}

/// The distances of ranks 1 and 9 from rank 0 differ by 8, so they share the proxy's FIFOs.
pub(crate) fn peers_that_share_a_fifo(on: &Rank<'_>) {
    for peers in [[1, 9], [9, 1]] {
        one_at_a_time(on, &peers, &[100, 3_500_000, 0]);
    }
}

/// Rank 1's last send is shorter than rank 0's receive.
pub(crate) fn wrong_length(on: &Rank<'_>) {
    let message = |bytes| Message { peer: 1, is_from_rank_0: false, offset: 0, bytes }.end(on);
    let mut ends = vec![message(8); 40];
    ends.push(message(if on.comm.rank() == 0 { 500_000 } else { 400_000 }));
    let stream = &on.streams[0];
    let cause =
        exchange(on, &ends).and(on.on_gpu.barrier(stream)).and(on.on_gpu.synchronize(stream)).unwrap_err();
    assert!(cause.to_string().contains("rank 1 sends 400000 bytes where rank 0 receives 500000"), "{cause}");
}

/// Rank 0's kernel waits long for its last send to be received. An abort must find the rank idle afterwards.
pub(crate) fn idle_afterwards(on: &Rank<'_>) {
    let message = Message { peer: 1, is_from_rank_0: true, offset: 0, bytes: 200_000 };
    if on.comm.rank() == 1 {
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
    exchange(on, &[message.end(on); 60]).and(on.on_gpu.synchronize(&on.streams[0])).unwrap();
    assert!(on.device().is_idle());
}
