// The memory that ranks share, and the kernels' arguments. src/layout.rs is the host's side of this
// file: it supplies the constants, and the sizes and offsets that are asserted here.

// A step flag: each half holds 48 bits of the call's signature above a 16-bit step number. It has one writer,
// which never gets two steps ahead of the reader, so two alternating flags suffice.
INLINE Flag128 flag(Flag128 signature, u32 step) { return {signature.low | u16(step), signature.high | u16(step)}; }
INLINE bool is_step(Flag128 seen, u32 step) { return u16(seen.low) == u16(step) && u16(seen.high) == u16(step); }

// Totals of the one-sided calls' signals between the owner and one peer. The peer writes only `arrived`.
struct SignalCounts {
    Flag128 arrived;
    u64 sent, taken;
};

// The state of one channel, in each rank's device memory. Block b of each rank works only with block b of its
// peers. It starts as zeros. Counters live here and not in arguments, so that graphs replay.
struct ChannelState {
    // Only the owner uses these.
    u32 steps, staged_steps, calls;
    u32 broken;    // In block 0: a call has failed in some block, so every later call fails in all.
    u32 withdrawn; // The peers have been told to keep out of this rank's registered buffers.
    u32 position;  // Where a launch that yielded left off.
    u32 yield_counts;  // In block 0: the blocks that have left a yielding launch, and above them the unfinished ones.
    u32 commands;      // How many the block has taken from its CommandQueue.
    u32 announcements; // In block 0: how many calls the worker kernel has announced.
    u32 departures;    // In block 0: the blocks that have left the worker kernel, and above them those that gave up.
    u32 fifo_steps[FIFOS];
    u32 chunks_moved[FIFOS], cursors[FIFOS];  // By thread: where a transfer kernel that yielded left off.
    u32 assignments[FIFOS];  // How many each proxy FIFO has taken.
    u32 lists;               // In block 0: how many lists of transfers have been announced.
    u32 puts_sent, puts_applied, signal_waits;  // In block 0: the steps of the proxy's two FIFOs for puts.

    // Peers write these. Even and odd steps alternate between the two halves of an array.
    alignas(1024) Flag128 flags[2][MAX_RANKS];
    Flag128 filled[MAX_RANKS][2];
    Flag128 drained[MAX_RANKS];
    u64 withdrawals[MAX_RANKS];  // The direct call that each rank has given up.
    SignalCounts signals[MAX_RANKS];  // In block 0.
    alignas(1024) Flag128 lines[2][LL_BYTES / 8];
    u8 slots[2][STEP_BYTES];
    u8 fifos[FIFO_BYTES];
};

// In host memory, where the host can end every wait without calling the GPU's runtime.
struct alignas(128) Status {
    u32 abort;
    u32 doorbell;  // What the stream waits for between yielding launches.
    u32 awaited;   // During a long wait: one more than the awaited rank's index.
    u32 advanced;  // Set when a long wait ends, and cleared by the host.
    // A mismatch of signatures. It is valid once `disagrees` is set to one more than the other rank's index.
    Flag128 ours, theirs;
    u32 call, disagrees;
    u32 left;      // Set by the host once the rank's last kernel has run.
    u32 failed_call;  // Set to 1 by each launch that ends a call in failure.
};

// In host memory: a two-slot FIFO for one direction of a send or receive, with the proxy thread at the other
// end.
struct ProxyFifo {
    Flag128 filled[2];
    Flag128 drained;
    Flag128 wanted;  // Tells the proxy what to receive.
    Flag128 assigned;  // In a list of transfers: which is next, or END_OF_LIST.
    alignas(64) u8 slots[2][PROXY_SLOT_BYTES];
};

// A GPU's reads of one line of host memory wait for each other, so each block polls a line of its own.
struct alignas(128) LoneFlag {
    Flag128 flag;
};

// In host memory: the buffers through which a collective passes to and from the proxy thread.
struct Staging {
    Flag128 filled[2][STAGED_BLOCKS];
    LoneFlag done[STAGED_BLOCKS];
    Flag128 listed;  // The length of a list of transfers, which is in `inputs`.
    alignas(64) u8 inputs[2][STAGED_BYTES];
    u8 outputs[2][STAGED_BYTES];
    ProxyFifo fifos[2 * PROXY_FIFOS];
    ProxyFifo outgoing_puts, incoming_puts;
};

// It begins each slot of the proxy's FIFOs for puts, and is followed by one chunk of a put.
struct alignas(64) PutHeader {
    u8* target;   // As the peer's kernels address it.
    u64 window;
    u32 peer, bytes;
    u32 is_last;  // On the way out: whether the signal follows this chunk. On the way in: whether the wait is over.
};

// Work for one block of the worker kernel. The top byte of each 8-byte word is free for a tag.
struct alignas(64) Command {
    u32 count;     // Bytes in a copy, or elements in a reduction.
    u8 opcode;
    u8 sources, targets;
    u64 partials;  // A bit for each address whose elements are partial results, in the accumulator type.
    u8* addresses[COMMAND_ADDRESSES];  // The sources, and then the targets.
};

// In host memory: an SPSC ring from the proxy thread to one block. Commands are numbered from 1. Each of a command's
// first POLLED_WORDS words is tagged with its number, so that one round trip over PCIe both finds and fetches it.
struct CommandQueue {
    LoneFlag completed;  // A plain count.
    Command commands[QUEUE_DEPTH];
};

// In host memory: what the worker kernel shares with the proxy thread.
struct WorkQueues {
    Flag128 announced;  // The call's signature. Its buffers are valid once this is raised.
    u64 send, recv;
    CommandQueue queues[MOST_BLOCKS];
};

// The communicator as kernels see it. Its ranks are those that share memory with this one, numbered from 0.
struct DevComm {
    ChannelState* channels[MAX_RANKS];
    Status* doorbells[MAX_RANKS];  // Null unless launches yield.
    Status* status;
    Staging* staging;
    u32 rank, size;
    u32 system;     // Whether a peer is on another GPU.
    u16 yields;     // Whether to leave rather than spin.
    u16 resumes;    // Whether an earlier launch began this call.
};

// What a collective leaves in its output if it fails.
struct Poison {
    const u8* preserved;  // The piece of the output that is also the call's source, or null.
    u8 value;          // For every byte of the other pieces.
};

// The arguments of a collective. Each rank in `from` has a piece for each rank in `to`.
struct Collective {
    DevComm dev_comm;
    Flag128 signature;
    const u8* send;
    u8* recv;
    u64 piece;        // Bytes.
    u64 total;        // Of all ranks' pieces. When a buffer is split, the last ones are short.
    u64 send_stride;  // Between the pieces for successive ranks.
    u64 recv_stride;  // Between the pieces from successive ranks.
    u32 rounds;       // In each, every block moves one chunk of each piece.
    u32 chunk;
    u32 slot;         // Bytes from one slot to the next: the same in every call.
    u32 from, to;     // A rank, or EVERYONE.
    u8 protocol;
    u8 reduces;       // Whether pieces are reduced on arrival.
    u8 split;         // Whether every rank but a root takes a piece, and then passes its result to those in `to`.
    u8 first_owner;   // The rank of the first piece. The others follow in cyclic order.
    u8 data_type, op;
    u8 ring[MAX_RANKS];  // The ranks in ring order, from this one.
    // For PROTOCOL_DIRECT: this rank's buffers, as each rank addresses them.
    const u8* send_at[MAX_RANKS];
    u8* recv_at[MAX_RANKS];
    Poison poison;
};

struct Staged {
    DevComm dev_comm;
    Flag128 signature;
    const u8* send;
    u8* recv;
    u64 piece;
    u32 send_pieces, recv_pieces;
    u32 rounds, chunk;
    Poison poison;
};

struct Worker {
    DevComm dev_comm;
    Flag128 signature;
    WorkQueues* work;
    const u8* send;
    u8* recv;
    u64 piece;
    u32 recv_pieces;
    u32 ranks;  // Of all nodes.
    u8 data_type, op;
    Poison poison;
};

struct Transfer {
    u8* data;
    u64 bytes;
    u32 peer;     // For the proxy.
    u32 next;     // In a list: the next transfer on the same FIFO, END_OF_LIST or UNASSIGNED.
    u8 fifo;      // Sends to each rank, receives from each, sends through the proxy, receives through it.
    u8 after;     // In Transfers: the transfer before this on the same FIFO, or itself.
    u8 first;     // It is striped over `stripes` blocks from this one, wrapping at TransferSetup::blocks.
    u8 stripes;
    u8 poison;    // As Poison::value.
    u8 uses_gdr;  // Whether its whole chunks go through TransferSetup::gdr_buffer.
};

struct TransferSetup {
    DevComm dev_comm;
    u8* gdr_buffer;  // Two slots for each proxy FIFO, in device memory.
    u32 count, blocks, slot;
};

struct Transfers {
    TransferSetup setup;
    Transfer list[MAX_TRANSFERS];
};

struct TransferList {
    TransferSetup setup;
    const Transfer* list;
    u32 first[FIFOS];  // Each FIFO's first transfer, or END_OF_LIST.
    u32 uses_proxy;
};

struct ListPart {
    const ChannelState* channel;  // This rank's first.
    Transfer* on_device;
    Transfer* on_host;  // Null unless the proxy has a part in the list.
    u32 count;
    Transfer list[LIST_PART];
};

// By rank: how many signals to send, and how many to wait for.
struct Signals {
    DevComm dev_comm;
    u64 to_send[MAX_RANKS], to_take[MAX_RANKS];
};

// A put with a signal, through the proxy thread.
struct ProxyPut {
    DevComm dev_comm;
    const u8* source;
    u8* target;
    u64 bytes, window;
    u32 peer, chunks;
};

// A wait for signals that come through the proxy thread.
struct ProxyWait {
    DevComm dev_comm;
    Flag128 request;  // Only the proxy thread interprets it.
};

// The fields in which the LL calls of one launch differ.
struct LlCall {
    Flag128 signature;
    const u8* send;
    u8* recv;
    u32 piece, total, send_stride, recv_stride, chunk;
    u8 blocks, from, to, reduces, data_type, op;
    Poison poison;
};

struct LlGroup {
    DevComm dev_comm;
    u32 count;
    LlCall calls[GROUP_CALLS];
};

struct Scale {
    Vector factor;
    const void* factor_at;  // If not null, the factor is read from here.
    const u8* from;
    u8* to;                 // The rows, packed.
    u64 stride, count;
    u32 rows, data_type;
};
