"""Where a command's work runs: in this process, or on the actors of a Ray cluster."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from typing import Any

from .. import Backend
from .._extras import require
from ..hosts._ray_cluster import local_cluster
from . import models, options

# `map(work, items)` yields `work(model, item)` for each item, in order.
Map = Callable[[Callable[[Backend, Any], Any], Iterable[Any]], Iterator[Any]]
_RESTARTS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Ray", "Share the work among actors, each with a model.")
    group.add_argument(
        "--actors",
        type=options.positive,
        metavar="N",
        help="use N actors (default: none, and the work runs in this process)",
    )
    group.add_argument(
        "--ray-address",
        metavar="ADDRESS",
        help='a running cluster, or "auto" to find one (default: start one here)',
    )
    group.add_argument(
        "--actor-cpus", type=options.positive, metavar="N", help="the CPUs of each (default: 1)"
    )


class _Actor:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._model: Backend | None = None

    def run(self, work: Callable[[Backend, Any], Any], item: Any) -> Any:
        # Opened here, since Ray hands back a call's error, and buries a constructor's.
        if self._model is None:
            self._model = models.open_model(self._arguments)
        return work(self._model, item)


@contextmanager
def mapper(arguments: argparse.Namespace) -> Iterator[Map]:
    if arguments.actors is None:
        if arguments.ray_address or arguments.actor_cpus:
            raise ValueError("--ray-address and --actor-cpus need --actors")
        model = models.open_model(arguments)
        yield lambda work, items: (work(model, item) for item in items)
        return
    ray, cpus = require("ray", "ray"), arguments.actor_cpus or 1
    gpus = int((arguments.device or "").startswith("cuda"))
    # Ray prints its notices, such as an actor's death, where the results belong.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        if arguments.ray_address:
            stack.enter_context(
                ray.init(arguments.ray_address, logging_level=logging.WARNING, log_to_driver=False)
            )
        elif not ray.is_initialized():
            stack.enter_context(local_cluster(arguments.actors * cpus))
            if gpus * arguments.actors > (found := int(ray.cluster_resources().get("GPU", 0))):
                raise ValueError(f"each actor needs a GPU, and this machine has {found}")
        remote = ray.remote(
            num_cpus=cpus, num_gpus=gpus, max_restarts=_RESTARTS, max_task_retries=_RESTARTS
        )(_Actor)
        theirs = argparse.Namespace(**vars(arguments))
        # An actor starts in another folder.
        theirs.model = (
            os.path.abspath(theirs.model) if os.path.exists(theirs.model) else theirs.model
        )
        actors = [remote.remote(theirs) for _ in range(arguments.actors)]
        for actor in actors:
            stack.callback(ray.kill, actor)
        pool = ray.util.ActorPool(actors)
        latest: dict[Any, Any] = {}

        def submit(work: Any, actor: Any, item: Any) -> Any:
            latest[actor] = actor.run.remote(work, item)
            return latest[actor]

        try:
            yield lambda work, items: pool.map(partial(submit, work), items)
        except ray.exceptions.RayTaskError as error:
            # Ray would print a notice for each task whose actor is killed under it.
            ray.wait(list(latest.values()), num_returns=len(latest))
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise RuntimeError(
                f"an actor failed, also after {_RESTARTS} restarts: {error}"
            ) from None
