// Runs several LL calls of a group in one launch. Each is the step that it would be in a launch of its own, so
// the ranks need not group their calls alike. No call touches another's output, so blocks need not wait for each other.

extern "C" __global__ void BOUNDS(THREADS, OCCUPANCY) ll_group(PARAMETER LlGroup group) {
    __shared__ Collective c;
    await_previous_kernel();
    if (threadIdx.x == 0) {
        c.dev_comm = group.dev_comm;
        c.rounds = 1, c.slot = 0, c.protocol = PROTOCOL_LL, c.split = false, c.first_owner = 0;
    }
#pragma unroll 1
    for (u32 i = 0; i < group.count; i++) {
        const LlCall& call = group.calls[i];
        if (blockIdx.x >= call.blocks) continue;
        if (threadIdx.x == 0) {
            c.signature = call.signature, c.send = call.send, c.recv = call.recv;
            c.piece = call.piece, c.total = call.total, c.chunk = call.chunk;
            c.send_stride = call.send_stride, c.recv_stride = call.recv_stride;
            c.from = call.from, c.to = call.to;
            c.reduces = call.reduces, c.data_type = call.data_type, c.op = call.op;
            c.poison = call.poison;
        }
        __syncthreads();
        run_call<PROTOCOL_LL>(c);
        __syncthreads();
    }
}
