"""The PPLS protocol: rank 0 sends a request, every rank answers it, and the replies are summed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from gpu_ppls.distributed.communicator import Communicator, DeviceMemory, PeerFailed
from gpu_ppls.rows import Array

if TYPE_CHECKING:
    from gpu_ppls.distributed.mpi import MpiCommunicator


@dataclass
class Message:
    """A flat float64 array. Subclasses add fields, which are views of its parts."""

    buffer: Array


class MessageFormat[M: Message]:
    """A message type and the shapes of its fields."""

    def __init__(self, message_type: type[M], **shapes: tuple[int, ...]) -> None:
        self._type, self._fields, self.size = message_type, [], 0
        for shape in shapes.values():  # in the order of the message's fields
            start, self.size = self.size, self.size + math.prod(shape)
            self._fields.append((slice(start, self.size), shape if len(shape) > 1 else None))

    def wrap(self, buffer: Array) -> M:
        """The message that `buffer` holds."""
        views = [
            buffer[part].reshape(shape) if shape else buffer[part] for part, shape in self._fields
        ]
        return self._type(buffer, *views)


@dataclass(frozen=True, eq=False)
class Service[Request: Message, Reply: Message]:
    """What each rank does on a request. `respond` returns the reply's buffer, on its device."""

    respond: Callable[[Request], Array]
    request: MessageFormat[Request]
    reply: MessageFormat[Reply]


class Coordinator:
    """One model's or one batch's rounds. All ranks construct it and call `run`.

    Each round starts with the first service's request, whose extra last number is 0 to stop, or
    else the number of the intended service, from 1. A request of another size then follows. A
    reply's extra number counts the ranks that failed, so that a round needs no separate check.
    """

    def __init__(
        self,
        comm: Communicator,
        device: DeviceMemory,
        services: Sequence[Service[Any, Any]] = (),
        replies_on_host: bool = False,
    ) -> None:
        self._comm, self._device, self._services = comm, device, services
        self._mpi = cast("MpiCommunicator", comm)  # used only among several ranks
        self._replies_on_host, self._announced = replies_on_host, 0
        self._failures: list[BaseException] = []

    def run[T](self, lead: Callable[[], T]) -> T | None:
        """Call `lead` on rank 0, and return its result there. The other ranks serve `call`."""
        if self._comm.size == 1 or not self._services:
            return None if self._comm.rank else lead()
        mpi, result = self._mpi, None
        sizes = [(service.request.size, service.reply.size) for service in self._services]
        by_size = {size: mpi.create_buffer(size + 1) for size, _ in sizes}
        self._requests = [by_size[size] for size, _ in sizes]
        self._replies = [mpi.create_buffer(size + 1) for _, size in sizes]
        for buffer in (*self._requests, *self._replies):
            buffer.fill(0)
        with mpi.errors.check_before(f"rounds of {sizes}"):
            if mpi.rank == 0:
                try:  # no stop is sent after Ctrl-C, when the others may have exited
                    result = lead()
                except (Exception, PeerFailed) as error:
                    self._failures.insert(0, error)
                self._announce(0)
            else:
                while number := self._receive_number():
                    self._respond(number - 1, None)
        if self._failures:
            raise self._failures[0]
        return result

    def call[Request: Message, Reply: Message](
        self, service: Service[Request, Reply], request: Request
    ) -> Reply:
        """One round, from within `lead`: the sum of all ranks' replies."""
        if (buffer := self._device.upload(request.buffer)) is not request.buffer:
            request = service.request.wrap(buffer)
        if self._comm.size == 1:
            reply = service.respond(request)
        else:
            index = self._services.index(service)
            self._requests[index].write(buffer)
            with self._mpi.errors.abort_on_error():
                self._announce(index + 1)
                self._respond(index, request)
            if self._failures or self._replies[index].read_last():
                raise self._failures[0] if self._failures else PeerFailed
            reply = self._replies[index].read(service.reply.size)
        return service.reply.wrap(self._device.download(reply) if self._replies_on_host else reply)

    def _announce(self, number: int) -> None:
        if number != self._announced:
            self._requests[0].fill(number, start=self._services[0].request.size)
            self._announced = number
        self._mpi.broadcast_buffer(self._requests[0].memory)

    def _receive_number(self) -> int:
        self._mpi.broadcast_buffer(self._requests[0].memory)
        return int(self._requests[0].read_last())

    def _respond(self, index: int, request: Message | None) -> None:
        service, buffer, reply = self._services[index], self._requests[index], self._replies[index]
        if buffer is not self._requests[0]:
            self._mpi.broadcast_buffer(buffer.memory)
        try:
            request = request or service.request.wrap(buffer.read(service.request.size))
            reply.write(service.respond(request))
        except BaseException as error:
            self._failures.append(error)
            self._mpi.errors.notify_peers(error)
            reply.fill(1)
        self._mpi.reduce_buffer(reply.memory)
        if self._failures and not isinstance(self._failures[0], Exception | PeerFailed):
            # Ctrl-C, which the others can notice now that the round is over.
            raise self._failures[0]
