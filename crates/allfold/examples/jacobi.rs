//! Jacobi's method on a plate whose rows are divided among GPUs. One kernel runs every step and
//! exchanges the halos itself. It is timed beside the same solver with a launch and an exchange for
//! each step, and both are compared with a run on one rank.
//!
//! `allfold run -n 4 jacobi [WIDTH [STEPS [BLOCKS [THREADS]]]]`

use std::time::Instant;

use allfold::{Communicator, DeviceBuffer, DeviceCommunicator, DeviceHeap, Gpu, Result, Stream};

#[derive(Clone, Copy)]
struct Problem {
    /// Of all ranks together, and a multiple of their number.
    rows: usize,
    width: usize,
    steps: usize,
    /// On each rank. All must fit on the GPU at once, with those of the ranks that share it.
    blocks: u32,
    threads: u32,
}

/// As in `jacobi.cu`.
#[repr(C)]
struct Plate {
    grids: *mut f32,
    finished: *mut u64,
    edges: *mut f32,
    halos: *mut f32,
    rows: i32,
    width: i32,
    step: i32,
}

/// This rank's rows after the last step, and the seconds for one step.
fn solve(world: &Communicator, gpu: &Gpu, problem: Problem, in_one_kernel: bool) -> Result<(Vec<f32>, f64)> {
    let Problem { width, steps, blocks, threads, .. } = problem;
    let (rank, rows, stream) = (world.rank(), problem.rows / world.size(), &Stream::new(gpu)?);
    let cells = (rows + 2) * width;
    let heap = DeviceHeap::new(world, gpu, 8 * cells + 8 * blocks as usize + 1024)?;
    let [all_steps, one_step] = heap.compile(include_str!("jacobi.cu"), ["all_steps", "one_step"])?;
    let (grids, finished) = (heap.allocate::<f32>(2 * cells)?, heap.allocate::<u64>(blocks as usize + 2)?);
    let start: Vec<f32> =
        (0..cells).map(|cell| ((rank * rows * width + cell) * 7919 % 1009) as f32).collect();
    grids.write(&start.repeat(2), stream)?;

    let comm = DeviceCommunicator::new(world, gpu)?;
    let counts: Vec<usize> =
        (0..world.size()).map(|other| width * usize::from(other.abs_diff(rank) == 1)).collect();
    let edges = DeviceBuffer::<f32>::zeroed(counts.iter().sum(), stream)?;
    let mut halos = DeviceBuffer::<f32>::zeroed(edges.len(), stream)?;
    let mut plate = Plate {
        grids: grids.as_ptr(),
        finished: finished.as_ptr(),
        edges: edges.as_ptr(),
        halos: halos.as_ptr(),
        rows: rows as i32,
        width: width as i32,
        step: steps as i32,
    };

    heap.barrier()?;
    let began = Instant::now();
    if in_one_kernel {
        // SAFETY: the plate describes the buffers, which outlive the kernel.
        unsafe { all_steps.launch(blocks, threads, &plate, stream) }?;
    } else {
        for step in 1..=steps {
            plate.step = step as i32;
            // SAFETY: likewise.
            unsafe { one_step.launch(blocks, threads, &plate, stream) }?;
            comm.all_to_all_v(&edges, &counts, &mut halos, &counts, stream)?;
        }
    }
    heap.synchronize(stream)?;
    heap.barrier()?;
    let seconds = began.elapsed().as_secs_f64() / steps as f64;
    Ok((grids.to_vec(stream)?[steps % 2 * cells + width..][..rows * width].to_vec(), seconds))
}

fn main() -> Result<()> {
    let world = Communicator::world()?;
    let gpu = Gpu::open(world.local_rank() % Gpu::count()?)?;
    let argument = |index, otherwise: usize| {
        let given = std::env::args().nth(index).map(|text| text.parse().ok().filter(|&number| number > 0));
        given.unwrap_or(Some(otherwise)).expect("the arguments are numbers above 0")
    };
    let width = argument(1, 1024);
    let rows = width.next_multiple_of(world.size());
    let blocks = argument(3, 128 / world.size()).clamp(1, rows / world.size()) as u32;
    let problem =
        Problem { rows, width, steps: argument(2, 2000), blocks, threads: argument(4, 1024) as u32 };

    let (persistent, in_one_kernel) = solve(&world, &gpu, problem, true)?;
    let (stepwise, step_by_step) = solve(&world, &gpu, problem, false)?;
    let alone = world.split(Some(world.rank() as u32), 0)?.expect("this rank has a colour");
    let (whole, _) = solve(&alone, &gpu, problem, false)?;
    let expected = &whole[world.rank() * persistent.len()..][..persistent.len()];
    assert!(
        persistent == expected && stepwise == expected,
        "rank {} differs from a run on one rank",
        world.rank()
    );
    world.barrier()?;
    if world.rank() == 0 {
        println!("{rows} x {width} on {} ranks matches one rank bit for bit", world.size());
        println!(
            "in one kernel: {:.2} µs a step; step by step: {:.2} µs",
            in_one_kernel * 1e6,
            step_by_step * 1e6
        );
    }
    Ok(())
}
