"""Encodes all that a session tells its scheduler, and keeps the last answers to send them again."""

from typing import Any

from kvkeeper.config.limits import MAX_STEPS_AHEAD
from kvkeeper.server.observability.stats import Stats
from kvkeeper.server.peers import Peer, refused
from kvkeeper.v1.cache_pb2 import Header
from kvkeeper.v1.codec.steps import done_response
from kvkeeper.v1.errors import KvkeeperError
from kvkeeper.v1.step_pb2 import StreamStepsResponse


class Responder:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._answers: dict[int, tuple[Peer, bytes]] = {}
        """The answers to the last steps that were done, and where each went."""
        self.set_header(Header())

    def set_header(self, header: Header) -> None:
        self.header = header
        self._encoded_header = StreamStepsResponse(header=header).SerializeToString()

    def tell(self, peer: Peer, **response: Any) -> None:
        """Sends a StreamStepsResponse with this field."""
        peer.send(StreamStepsResponse(header=self.header, **response).SerializeToString())

    def refuse(self, peer: Peer, number: int, error: KvkeeperError) -> None:
        self._stats.count_refusal(error.code.name)
        self.tell(peer, refused=refused(error, number))

    def done(self, peer: Peer, number: int, accepted: bytes, attachment: bytes) -> None:
        answer = self._encoded_header + done_response(number, accepted, attachment)
        peer.send(answer)
        self._answers[number] = peer, answer
        if len(self._answers) > MAX_STEPS_AHEAD:
            del self._answers[next(iter(self._answers))]

    def replay(self, peer: Peer, number: int) -> bool:
        """Sends a finished step's answer again. Returns False if there is none to send."""
        if number not in self._answers:
            return False
        _, answer = self._answers[number]
        self._answers[number] = peer, answer
        peer.send(answer)
        return True

    def catch_up(self, peer: Peer) -> None:
        """Sends the answers that went to an earlier stream, and may have been lost with it."""
        for number in [number for number, (to, _) in self._answers.items() if to is not peer]:
            self.replay(peer, number)

    def forget_answers(self) -> None:
        self._answers.clear()
