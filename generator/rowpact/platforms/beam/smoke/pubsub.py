"""As much of Pub/Sub as a pipeline calls, on a loopback port."""

import threading
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any, Self

import grpc
from google.protobuf.empty_pb2 import Empty
from google.pubsub_v1 import types

PULL_SECONDS = 0.1
MAX_REQUEST_BYTES = 10_000_000


class LoopbackPubSub:
    """Set PUBSUB_EMULATOR_HOST to `address`. Every name exists, unless it is in `absent`."""

    def __init__(self) -> None:
        self.waiting: dict[str, deque[Any]] = defaultdict(deque)  # By subscription.
        self.published: dict[str, list[bytes]] = defaultdict(list)  # By topic.
        self.absent: set[str] = set()
        self.unsubscribed: set[str] = set()
        self._arrived = threading.Condition()
        self._ids = count(1)
        limits = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        self._server = grpc.server(ThreadPoolExecutor(4), self._services(), options=limits)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self) -> Self:
        self._server.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop(None)

    def deliver(self, subscription: str, bodies: list[bytes]) -> None:
        with self._arrived:
            for body in bodies:
                message = types.PubsubMessage.pb()(data=body, message_id=str(next(self._ids)))
                message.publish_time.GetCurrentTime()
                self.waiting[subscription].append(message)
            self._arrived.notify_all()

    def _services(self) -> list[Any]:
        methods: dict[str, dict[str, Any]] = {
            "Publisher": {
                "Publish": self._publish,
                "GetTopic": lambda request, call: self._find(request.topic, call),
                "ListTopicSubscriptions": self._subscriptions,
            },
            "Subscriber": {
                "Pull": self._pull,
                "Acknowledge": lambda request, call: Empty(),
                "GetSubscription": lambda request, call: self._find(request.subscription, call),
            },
        }
        return [
            grpc.method_handlers_generic_handler(
                f"google.pubsub.v1.{service}",
                {name: _handler(name, method) for name, method in handlers.items()},
            )
            for service, handlers in methods.items()
        ]

    def _find(self, name: str, call: Any) -> Any:
        if name in self.absent:
            call.abort(grpc.StatusCode.NOT_FOUND, "Resource not found")
        return Empty()  # It reads as a topic or subscription with every default.

    def _subscriptions(self, request: Any, call: Any) -> Any:
        names = [] if request.topic in self.unsubscribed else [f"{request.topic}-reader"]
        return types.ListTopicSubscriptionsResponse.pb()(subscriptions=names)

    def _publish(self, request: Any, call: Any) -> Any:
        self.published[request.topic] += [message.data for message in request.messages]
        ids = [str(next(self._ids)) for _ in request.messages]
        return types.PublishResponse.pb()(message_ids=ids)

    def _pull(self, request: Any, call: Any) -> Any:
        reply, waiting = types.PullResponse.pb()(), self.waiting[request.subscription]
        with self._arrived:
            self._arrived.wait_for(lambda: waiting, PULL_SECONDS)
            for _ in range(min(len(waiting), request.max_messages)):
                message = waiting.popleft()
                reply.received_messages.add(ack_id=message.message_id, message=message)
        return reply


def _handler(name: str, method: Any) -> Any:
    return grpc.unary_unary_rpc_method_handler(
        method, getattr(types, f"{name}Request").pb().FromString, lambda r: r.SerializeToString()
    )
