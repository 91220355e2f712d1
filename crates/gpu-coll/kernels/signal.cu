// Sends and waits for the signals of one-sided calls. It is one block, whose thread t deals with rank t. The
// puts are copies that the stream has completed before this kernel.

extern "C" __global__ void BOUNDS(THREADS, 1) signals(PARAMETER Signals c) {
    await_previous_kernel();
    const DevComm& dev_comm = c.dev_comm;
    const bool has_peer = threadIdx.x < dev_comm.size;
    const u32 peer = has_peer ? threadIdx.x : 0;
    SignalCounts& counts = own_channel(dev_comm).signals[peer];
    auto have_arrived = [&] { return load_acquire(&counts.arrived).low - counts.taken >= c.to_take[peer]; };
    auto ready = [&](u32) { return !has_peer || spin(dev_comm, peer, have_arrived); };
    auto work = [&](u32 step) {
        if (has_peer && step == 0 && c.to_send[peer]) {
            counts.sent += c.to_send[peer];
            Flag128* arrived = &dev_comm.channels[peer]->signals[dev_comm.rank].arrived;
            release(arrived, Flag128{counts.sent, 0}, dev_comm.system, dev_comm.doorbells[peer]);
        }
        if (has_peer && step == 1) counts.taken += c.to_take[peer];
        return true;
    };
    if (leaves_broken(dev_comm) || run_steps(dev_comm, 1, ready, work) == UNFINISHED) call_fails(dev_comm);
}
