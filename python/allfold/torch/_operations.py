"""The collectives, sends and receives of torch.distributed, as calls on a communicator."""

from __future__ import annotations

import array
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import Error
from ._call import Call, as_array, check_reducible, gpu_of, is_plain
from ._group import Group, Transfer
from ._sparse import all_reduce_sparse
from ._work import FinishedWork

if TYPE_CHECKING:
    from .._native import _Op

# PyTorch has an options class for each collective. They differ in which of these fields they have.
Options: TypeAlias = Any
Work: TypeAlias = dist.Work | None

_OPERATORS: dict[object, _Op] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}


class _Defaults:
    """The options of a call that is given none."""

    asyncOp = True
    reduceOp = dist.ReduceOp(dist.ReduceOp.SUM)
    rootRank = 0
    timeout = timedelta(0)


class _Reduction(NamedTuple):
    op: _Op
    # What each rank's input is first multiplied by.
    factor: float | Tensor | None = None


def _reduction(opts: Options, tensors: list[Tensor]) -> _Reduction:
    for tensor in tensors:
        check_reducible(tensor)
    op = opts.reduceOp
    if op.op == dist.ReduceOp.PREMUL_SUM:
        return _Reduction("sum", op.__getstate__()[1])
    return _Reduction(_OPERATORS[op.op])


def _only(items: list[Any]) -> Any:
    """PyTorch's lists have an entry for each of a rank's devices."""
    if len(items) != 1:
        raise ValueError(f"allfold takes one tensor for each rank, but was given {len(items)}")
    return items[0]


def _counts(tensors: list[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


class Operations:
    """The methods that PyTorch calls on a back end."""

    _group: Group

    def _per_rank(self, tensors: list[Tensor]) -> list[Tensor]:
        size = self._group.comm.size
        if len(tensors) != size:
            raise ValueError(f"the list has {len(tensors)} tensors, but the group has {size} ranks")
        return tensors

    def allreduce(self, tensors: list[Tensor], opts: Options = _Defaults) -> Work:
        tensor, group = _only(tensors), self._group
        if tensor.is_sparse:
            if opts.reduceOp.op != dist.ReduceOp.SUM:
                raise ValueError("sparse tensors can only be summed")
            group.run(lambda call: all_reduce_sparse(call, tensor, group.comm.size), tensor, tensors, is_async=False)
            return FinishedWork(tensors)
        # The most common call takes a short cut, which halves its latency.
        op = _OPERATORS.get(opts.reduceOp.op)
        if op is not None and not opts.asyncOp and tensor.is_cpu and is_plain(tensor) and group.is_idle():
            check_reducible(tensor)
            group.comm.all_reduce(as_array(tensor), op)
            return group.finished
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options = _Defaults) -> Work:
        op, factor = _reduction(opts, tensors)

        def body(call: Call) -> None:
            for tensor in tensors:
                send, recv = call.input(tensor, factor=factor), call.output(tensor)
                call.started(call.comm.all_reduce(send, op, out=recv, stream=call.stream))

        return self._group.run(body, tensors[0], tensors, opts.asyncOp)

    def reduce(self, tensors: list[Tensor], opts: Options = _Defaults) -> Work:
        tensor, root = _only(tensors), opts.rootRank
        op, factor = _reduction(opts, tensors)

        def body(call: Call) -> None:
            send = call.input(tensor, factor=factor)
            recv = call.output(tensor) if self._group.comm.rank == root else None
            call.started(call.comm.reduce(send, op, root, out=recv, stream=call.stream))

        return self._group.run(body, tensor, tensors, opts.asyncOp)

    def broadcast(self, tensors: list[Tensor], opts: Options = _Defaults) -> Work:
        tensor, root = _only(tensors), opts.rootRank

        def body(call: Call) -> None:
            data = call.input(tensor) if self._group.comm.rank == root else call.output(tensor)
            call.started(call.comm.broadcast(data, root, stream=call.stream))

        return self._group.run(body, tensor, tensors, opts.asyncOp)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = _Defaults) -> Work:
        return self._all_gather_lists([_only(outputs)], [_only(inputs)], opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = _Defaults) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        return self._all_gather_lists([list(parts) for parts in zip(*outputs, strict=True)], inputs, opts)

    def _all_gather_lists(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        pairs = list(zip(inputs, map(self._per_rank, outputs), strict=True))

        def body(call: Call) -> None:
            for tensor, parts in pairs:
                send, recv, counts = call.input(tensor), call.output(*parts), _counts(parts)
                if len(set(counts)) == 1:
                    call.started(call.comm.all_gather(send, recv, stream=call.stream))
                else:
                    call.started(call.comm.all_gather_v(send, recv, counts, stream=call.stream))

        return self._group.run(body, inputs[0], [part for parts in outputs for part in parts], opts.asyncOp)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = _Defaults) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = _Defaults
    ) -> Work:
        pairs = list(zip(inputs, outputs, strict=True))

        def body(call: Call) -> None:
            for input, output in pairs:
                call.started(call.comm.all_gather(call.input(input), call.output(output), stream=call.stream))

        return self._group.run(body, inputs[0], outputs, opts.asyncOp)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options = _Defaults) -> Work:
        output, parts = _only(outputs), self._per_rank(_only(inputs))
        op, factor = _reduction(opts, outputs)

        def body(call: Call) -> None:
            send, recv, counts = call.input(*parts, factor=factor), call.output(output), _counts(parts)
            if len(set(counts)) == 1:
                call.started(call.comm.reduce_scatter(send, recv, op, stream=call.stream))
            else:
                call.started(call.comm.reduce_scatter_v(send, recv, counts, op, stream=call.stream))

        return self._group.run(body, output, outputs, opts.asyncOp)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = _Defaults) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = _Defaults
    ) -> Work:
        pairs = list(zip(inputs, outputs, strict=True))
        op, factor = _reduction(opts, outputs)

        def body(call: Call) -> None:
            for input, output in pairs:
                send, recv = call.input(input, factor=factor), call.output(output)
                call.started(call.comm.reduce_scatter(send, recv, op, stream=call.stream))

        return self._group.run(body, inputs[0], outputs, opts.asyncOp)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = _Defaults) -> Work:
        is_root = self._group.comm.rank == opts.rootRank
        return self._gather(self._per_rank(_only(outputs)) if is_root else [], _only(inputs), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Options = _Defaults) -> Work:
        return self._gather([output] if self._group.comm.rank == opts.rootRank else [], input, opts)

    def _gather(self, outputs: list[Tensor], input: Tensor, opts: Options) -> Work:
        def body(call: Call) -> None:
            recv = call.output(*outputs) if outputs else None
            call.started(call.comm.gather(call.input(input), recv, opts.rootRank, stream=call.stream))

        if len(set(_counts(outputs))) > 1:
            raise ValueError(f"the tensors of a gather must be equally large, but have {_counts(outputs)} elements")
        return self._group.run(body, input, outputs, opts.asyncOp)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options = _Defaults) -> Work:
        output, root = _only(outputs), opts.rootRank
        parts = self._per_rank(_only(inputs)) if self._group.comm.rank == root else []

        def body(call: Call) -> None:
            send = call.input(*parts) if parts else None
            call.started(call.comm.scatter(send, call.output(output), root, stream=call.stream))

        if len(set(_counts(parts))) > 1:
            raise ValueError(f"the tensors of a scatter must be equally large, but have {_counts(parts)} elements")
        return self._group.run(body, output, outputs, opts.asyncOp)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = _Defaults) -> Work:
        def body(call: Call) -> None:
            send, recv = call.input(*self._per_rank(inputs)), call.output(*self._per_rank(outputs))
            call.started(call.comm.all_to_all_v(send, _counts(inputs), recv, _counts(outputs), stream=call.stream))

        return self._group.run(body, inputs[0], outputs, opts.asyncOp)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Options = _Defaults
    ) -> Work:
        """Each list says how many rows go with each rank. An empty one means an equal share."""
        recv_counts, send_counts = self._counts_of_rows(output, output_rows), self._counts_of_rows(input, input_rows)

        def body(call: Call) -> None:
            send, recv = call.input(input), call.output(output)
            if output_rows or input_rows:
                call.started(call.comm.all_to_all_v(send, send_counts, recv, recv_counts, stream=call.stream))
            else:
                call.started(call.comm.all_to_all(send, recv, stream=call.stream))

        return self._group.run(body, input, [output], opts.asyncOp)

    def _counts_of_rows(self, tensor: Tensor, rows: list[int]) -> list[int]:
        size = self._group.comm.size
        if not rows and len(tensor) % size != 0:
            raise ValueError(f"a tensor's {len(tensor)} rows do not divide among {size} ranks")
        row = tensor.shape[1:].numel()
        return [count * row for count in rows or [len(tensor) // size] * size]

    def barrier(self, opts: Options = _Defaults) -> Work:
        """It also waits for the group's calls on the GPU."""
        self._group.synchronize_gpu()
        has_timeout = opts.timeout > timedelta(0)
        work = self._group.run(lambda call: call.started(call.comm.barrier()), None, [], opts.asyncOp or has_timeout)
        if work is not None and has_timeout and not opts.asyncOp:
            work.wait(opts.timeout)
        return work

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        tensor = _only(tensors)
        if gpu_of(tensor) is not None:
            return self._group.transfer_on_gpu(Transfer(True, tensor, peer))

        def body(call: Call) -> None:
            data = call.input(tensor)
            if tag != 0:
                call.started(call.comm.send(_tag_message(tag), peer))
            call.started(call.comm.send(data, peer))

        return self._group.run(body, tensor, tensors, is_async=True, kind="transfer")

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        tensor = _only(tensors)
        if gpu_of(tensor) is not None:
            return self._group.transfer_on_gpu(Transfer(False, tensor, peer))

        def body(call: Call) -> None:
            data = call.output(tensor)
            if tag != 0:
                received = _tag_message(0)
                call.started(call.comm.recv(received, peer))
                call.finally_do(lambda: _check_tag(received, tag, peer))
            call.started(call.comm.recv(data, peer))

        return self._group.run(body, tensor, tensors, is_async=True, kind="transfer")

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        raise NotImplementedError("allfold cannot receive from any rank: pass src")

    def eager_connect_single_device(self, device: torch.device) -> None:
        """PyTorch calls it on all ranks, for a group with a `device_id`."""
        if device.type == "cuda":
            self._group.use_gpu(device.index)

    def abort(self) -> None:
        self._group.comm.abort()
        self._group.shut_down()

    def shutdown(self) -> None:
        self._group.shut_down()

    # Other names that some releases call.
    allreduce_sparse = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _tag_message(tag: int) -> array.array[int]:
    """Precedes a message whose tag is not 0. Its odd length and type make it unlikely to pass for data."""
    return array.array("I", [tag & 0xFFFFFFFF] * 3)


def _check_tag(received: array.array[int], tag: int, peer: int) -> None:
    if received != _tag_message(tag):
        error = Error(
            f"a receive with tag {tag} has met a send of rank {peer} with tag {received[0]}: allfold matches the "
            "sends and receives of two ranks in their order"
        )
        error.kind, error.rank = "Mismatch", peer
        raise error
