"""Steady-state training throughput of ResNet-18 on CIFAR-10, compared with common baselines.

    python benchmarks/training_speed.py CIFAR10_DIRECTORY

Each implementation runs in its own process, so that none inherits another's allocator or compiler
settings. They alternate in rounds of a few steps, so that drift in the machine's speed affects all
of them equally.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from multiprocessing.connection import Connection
from statistics import median

import torch
from common import TargetChecker, TrainFunction, make_train_function, measure_seconds, save_results
from torch import Tensor, nn
from torch.nn import functional as F

from toughen import models
from toughen.data import DatasetSplits, load_data
from toughen.runtime.allocator import retain_freed_memory
from toughen.runtime.flops import measure_model_cost
from toughen.runtime.hardware import (
    choose_device,
    get_peak_memory_bytes,
    has_fast_bfloat16,
    synchronize,
)
from toughen.settings.loading import RecipeRequest

BATCH_SIZE, TRAIN_SAMPLE_COUNT, EPS = 128, 50_000, 8 / 255
TARGET_SPEEDUPS = {
    "cpu": {"plain loop": 3, "ART FGSM-RS": 3, "tuned loop": 1.1},
    "cuda": {"plain loop": 4, "tuned loop": 2},  # on an H100 or H200
}
LoopFactory = Callable[[DatasetSplits, torch.device], TrainFunction]


def build_resnet_and_optimizer(device: torch.device) -> tuple[nn.Module, torch.optim.SGD]:
    model = models.build("resnet18", (3, 32, 32), 10).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)


def time_training(train: TrainFunction, indices: Tensor, device: torch.device) -> float:
    """Return the seconds of `train(indices)`, including the work that it queues on `device`."""
    start_time = time.perf_counter()
    train(indices)
    synchronize(device)
    return time.perf_counter() - start_time


def make_research_loop(data: DatasetSplits, device: torch.device, is_tuned: bool) -> TrainFunction:
    """FGSM-RS with torchattacks. `is_tuned` adds bfloat16 and the channels-last memory format."""
    import torchattacks

    model, optimizer = build_resnet_and_optimizer(device)
    memory_format = torch.channels_last if is_tuned else torch.contiguous_format
    model.to(memory_format=memory_format)
    attack = torchattacks.FFGSM(model, eps=EPS, alpha=1.25 * EPS)
    attack.set_model_training_mode(model_training=True, batchnorm_training=True)
    inputs = data.train.inputs / 255

    def train(indices: Tensor) -> None:
        for batch_indices in indices.split(BATCH_SIZE):
            x = inputs[batch_indices].to(device, memory_format=memory_format)
            y = data.train.labels[batch_indices].to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=is_tuned):
                loss = F.cross_entropy(model(attack(x, y)), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train


def make_art_loop(data: DatasetSplits, device: torch.device) -> TrainFunction:
    from art.defences.trainer import AdversarialTrainerFBFPyTorch
    from art.estimators.classification import PyTorchClassifier

    model, optimizer = build_resnet_and_optimizer(device)
    classifier = PyTorchClassifier(
        model=model,
        loss=nn.CrossEntropyLoss(),
        input_shape=(3, 32, 32),
        nb_classes=10,
        optimizer=optimizer,
        clip_values=(0, 1),
        device_type="gpu" if device.type == "cuda" else "cpu",
    )
    trainer = AdversarialTrainerFBFPyTorch(classifier, eps=EPS)
    x, y = (data.train.inputs / 255).numpy(), F.one_hot(data.train.labels).float().numpy()
    return lambda indices: trainer.fit(x[indices], y[indices], batch_size=BATCH_SIZE, nb_epochs=1)


def make_toughen_loop(
    data: DatasetSplits, device: torch.device, overrides: dict[str, object]
) -> TrainFunction:
    request = RecipeRequest("atss-paper", {"runtime.device": str(device)} | overrides)
    return make_train_function(request, data)


def get_loop_factories(device: torch.device) -> dict[str, LoopFactory]:
    # The last entry has the compilation setting that the default does not select on this device.
    compiles = device.type == "cpu"
    variant = "toughen atss, compiled" if compiles else "toughen atss, not compiled"
    return {
        "ART FGSM-RS": make_art_loop,
        "plain loop": partial(make_research_loop, is_tuned=False),
        "tuned loop": partial(make_research_loop, is_tuned=True),
        "toughen atss": partial(make_toughen_loop, overrides={}),
        variant: partial(make_toughen_loop, overrides={"runtime.compile": compiles}),
    }


def run_worker(name: str, args: argparse.Namespace, connection: Connection) -> None:
    """Reply to each True with the seconds of one round, and to False with the peak memory in GB."""
    data, device = load_data(args.data), args.device
    train = get_loop_factories(device)[name](data, device)
    with retain_freed_memory() if name.startswith("toughen") else nullcontext():
        while connection.recv():
            indices = torch.randperm(len(data.train))[: args.steps * BATCH_SIZE]
            train(indices[:BATCH_SIZE])  # refills the caches that the other workers have evicted
            synchronize(device)
            connection.send(time_training(train, indices, device))
    connection.send(get_peak_memory_bytes(device) / 1e9)


def start_workers(args: argparse.Namespace) -> dict[str, Connection]:
    context, connections = multiprocessing.get_context("spawn"), {}
    for name in get_loop_factories(args.device):
        connections[name], worker_connection = context.Pipe()
        context.Process(target=run_worker, args=(name, args, worker_connection)).start()
        worker_connection.close()
    return connections


def run_round(connection: Connection) -> float:
    connection.send(True)
    return connection.recv()


def measure_overhead_over_fgsm_rs(data_directory: str, device: torch.device) -> float:
    """Alternate steps in one process, since two processes differ more than the methods do."""
    data, indices = load_data(data_directory), torch.arange(BATCH_SIZE)
    train_atss = make_toughen_loop(data, device, {"method": "atss"})
    train_fgsm_rs = make_toughen_loop(data, device, {"method": "fgsm-rs"})
    with retain_freed_memory():
        ratios = [
            time_training(train_atss, indices, device)
            / time_training(train_fgsm_rs, indices, device)
            for _ in range(24)
        ]
    return median(ratios) - 1


def measure_matmul_throughput(device: torch.device) -> float:
    """Return the peak FLOP/s of a large matrix multiplication."""
    size = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    matrix = torch.randn(size, size, device=device).to(dtype)

    def multiply() -> None:
        torch.matmul(matrix, matrix)
        synchronize(device)

    return 2 * size**3 / min(measure_seconds(multiply) for _ in range(50))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", default="auto", type=choose_device)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="training steps per round")
    args = parser.parse_args()

    workers = start_workers(args)
    # The first round includes loading and compilation.
    startup_seconds = {name: measure_seconds(run_round, worker) for name, worker in workers.items()}
    rounds = [{name: run_round(workers[name]) for name in workers} for _ in range(args.rounds)]
    results = {}
    for name, worker in workers.items():
        worker.send(False)
        throughput = args.steps * BATCH_SIZE / median(timings[name] for timings in rounds)
        peak_gigabytes = worker.recv()
        results[name] = {
            "images_per_second": throughput,
            "first_round_seconds": startup_seconds[name],
            "peak_gb": peak_gigabytes,
        }
        print(
            f"{name:<28}{throughput:9.1f} images/s   peak {peak_gigabytes:.2f} GB   "
            f"first round {startup_seconds[name]:.0f} s"
        )
    for process in multiprocessing.active_children():
        process.join()

    model = models.build("resnet18", (3, 32, 32), 10).eval()
    # Two forward passes, two backward passes for input gradients and one for weight gradients.
    flops_per_image = 5 * measure_model_cost(model, torch.zeros(1, 3, 32, 32)).flops
    peak_flops = measure_matmul_throughput(args.device)
    utilization = results["toughen atss"]["images_per_second"] * flops_per_image / peak_flops
    print(
        f"atss reaches {utilization:.0%} of the matmul throughput, {peak_flops / 1e9:,.0f} GFLOP/s"
    )
    save_results("training_speed", results | {"matmul_utilization": utilization}, args.device)

    targets = TargetChecker()
    for name, target in TARGET_SPEEDUPS[args.device.type].items():
        speedup = median(timings[name] / timings["toughen atss"] for timings in rounds)
        targets.check_at_least(f"speedup over {name}", speedup, target)
    overhead = measure_overhead_over_fgsm_rs(args.data, args.device)
    targets.check_at_most("overhead over fgsm-rs, percent", 100 * overhead, 2)
    if args.device.type == "cpu":
        targets.check_at_most("peak memory, GB", results["toughen atss"]["peak_gb"], 2.5)
    return targets.exit_status


if __name__ == "__main__":
    sys.exit(main())
