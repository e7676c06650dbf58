from contextlib import chdir, contextmanager
from pathlib import Path

from gauss.folders.code import find_source
from gauss.runtime.founding import Layout, create_cluster
from gauss.runtime.local import reserve_ports
from tests.support.cluster import Cluster


@contextmanager
def shared_cluster(tmp_path_factory, app=None, **layout):
    folder = tmp_path_factory.mktemp("shared") / "cluster"
    with reserve_ports() as base_port:
        with chdir(Path(__file__).parent):
            create_cluster(folder, Layout(base_port=base_port, **layout), find_source(app))
        with Cluster(folder, base_port) as cluster:
            cluster.start()
            yield cluster
