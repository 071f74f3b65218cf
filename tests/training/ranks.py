"""Starts two ranks under torchrun, which train on FOLDER/store and report what they saw: `ranks.py FOLDER`."""

import json
import os
import socket
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from imagestore import ImageStore, RandomCrop
from imagestore.torch import FeedDataset, FeedLoader


def launch(folder):
    from torch.distributed.run import main as torchrun

    # torchrun's own server would listen on every interface. It shares one that is already on its port.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torchrun(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={server.port}", __file__, folder])


def train(folder):
    dist.init_process_group("gloo")
    connections = [
        each for process in (os.getpid(), os.getppid()) for each in psutil.Process(process).net_connections()
    ]
    assert {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    store, trained = ImageStore.open(folder / "store"), []
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4 * 4 * 3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    dataset = FeedDataset(store, 8, RandomCrop(4, 4), shuffle=True, drop_last=True, normalize=(0, 255))
    loader = FeedLoader(dataset, num_workers=dist.get_rank())  # the ranks need not agree on this
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        model(batch["image"].flatten(1)).square().mean().backward()
        optimizer.step()
        trained += batch["id"].tolist()
        if step == 2:
            state = loader.state_dict()
    evaluated = torch.cat([batch["id"] for batch in FeedDataset(store, 8)]).tolist()
    report = {"trained": trained, "evaluated": evaluated, "state": state, "weights": model.module.weight.tolist()}
    (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]))
    else:
        launch(sys.argv[1])
