"""A Ray cluster that stays on this machine."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .._extras import require
from ..backends._sequences import check_sizes


def _set_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def local_cluster(cpus: int | None = None) -> Iterator[None]:
    """Runs Ray on loopback for a `with` block, with no dashboard and no usage statistics.

    `cpus` is how many Ray may hand out: by default, the machine's.
    """
    check_sizes(cpus=(cpus, 2**16))
    ray, constants = require("ray", "ray"), require("ray._private.ray_constants", "ray")
    if ray.is_initialized():
        raise RuntimeError("this process is already connected to a Ray cluster")
    with tempfile.TemporaryDirectory() as home:
        # Even with statistics off, Ray asks the clouds' metadata services where it runs, unless
        # it finds this file in its home folder. Workers get the real home back.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        homes = {"HOME": home, "USERPROFILE": home, "PYTHONUSERBASE": site.getuserbase()}
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
        real_homes, before = ({name: os.environ.get(name) for name in at} for at in (homes, quiet))
        # Ray read that variable when it was imported.
        had_clusters, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
        # It keeps its access token in that home too, and must not go on using another home's.
        tokens = require("ray._raylet", "ray").AuthenticationTokenLoader.instance()
        try:
            _set_environment(homes | quiet)
            tokens.reset_cache()
            ray.init(
                "local",
                num_cpus=cpus,
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"worker_process_setup_hook": lambda: _set_environment(real_homes)},
            )
            _set_environment(real_homes)
            yield
        finally:
            ray.shutdown()
            _set_environment(real_homes | before)
            constants.ENABLE_RAY_CLUSTER = had_clusters
            tokens.reset_cache()
