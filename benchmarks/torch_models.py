"""Trains one workload as a PyTorch user would write it, and prints its timings.

torch_models.py WORKLOAD eager|compiled
"""

import sys
import time

import torch
import workloads
from torch import nn
from torch.nn import functional


class OnImages(nn.Sequential):
    def forward(self, features):
        return super().forward(features["image"].permute(0, 3, 1, 2))  # So, channels last.


class Residual(nn.Module):
    def __init__(self, branch, shortcut=None):
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), shortcut or nn.Identity()

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


def classifier(channels, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


def mlp():
    return OnImages(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn():
    layers = []
    for before, filters in ((3, 32), (32, 64)):
        layers += nn.Conv2d(before, filters, 3, padding=1), nn.ReLU(True)
        layers += nn.Conv2d(filters, filters, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout(0.25)
    head = nn.Flatten(), nn.Linear(2304, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 10)
    return OnImages(*layers, *head)


def resnet():
    def unit(before, filters, stride):
        return nn.BatchNorm2d(before), nn.ReLU(True), nn.Conv2d(before, filters, 3, stride, 1)

    layers, before = [nn.Conv2d(3, 16, 3, padding=1)], 16
    for filters, first_stride in ((16, 1), (32, 2), (64, 2)):
        for stride in (first_stride, 1, 1):
            branch = *unit(before, filters, stride), *unit(filters, filters, 1)
            shortcut = None if stride == 1 else nn.Conv2d(before, filters, 3, stride, 1)
            layers.append(Residual(branch, shortcut))
            before = filters
    return OnImages(*layers, *classifier(64, 10))


def resnet_50():
    def normalized(before, filters, size, stride=1):
        conv = nn.Conv2d(before, filters, size, stride, size // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(filters))

    layers, before = [normalized(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for filters, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            stride = 1 if block else first_stride
            branch = [normalized(before, filters, 1), nn.ReLU(True)]
            branch += normalized(filters, filters, 3, stride), nn.ReLU(True)
            branch.append(normalized(filters, 4 * filters, 1))
            shortcut = None if block else normalized(before, 4 * filters, 1, stride)
            layers += Residual(branch, shortcut), nn.ReLU(True)
            before = 4 * filters
    return OnImages(*layers, *classifier(2048, 1000))


class EncoderLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        wide = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        self.feed_forward = nn.Sequential(*wide, nn.Dropout(0.1))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, h, mask=None):
        parts = (f(h).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in self.projections)
        mixed = functional.scaled_dot_product_attention(*parts, mask, dropout_p=0.1)
        h = self.first_norm(h + self.mix(mixed.transpose(1, 2).flatten(2)))
        return self.second_norm(h + self.feed_forward(h))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(48, 128), EncoderLayer(128, 2), EncoderLayer(128, 2))
        self.head = nn.Linear(128, 10)

    def forward(self, features):
        return self.head(self.body(features["image"].reshape(-1, 64, 48))[:, 0])


class BertBase(nn.Module):
    def __init__(self, width=768):
        super().__init__()
        self.words = nn.Embedding(workloads.BERT_VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(512, width))
        self.norm = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1))
        self.layers = nn.ModuleList(EncoderLayer(width, 12) for _ in range(12))
        pooler = nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1)
        self.head = nn.Sequential(*pooler, nn.Linear(width, 2))

    def forward(self, features):
        h = self.norm(self.words(features["ids"]) + self.positions[: workloads.BERT_LENGTH])
        mask = torch.arange(workloads.BERT_LENGTH) < features["length"][:, None, None, None]
        for layer in self.layers:
            h = layer(h, mask)
        return self.head(h[:, 0])


class LstmTagger(nn.Module):
    """It runs over the padding too, which on a CPU is quicker than packing the sentences."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(workloads.WORDS, 128)
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(256, workloads.TAGS))

    def forward(self, features):
        return self.head(self.lstm(self.words(features["ids"]))[0]).transpose(1, 2)


class WideAndDeep(nn.Module):
    def __init__(self):
        super().__init__()
        count = workloads.CATEGORICAL_COLUMNS
        self.deep, self.wide = (
            nn.ModuleList(nn.Embedding(workloads.BUCKETS, size, sparse=True) for _ in range(count))
            for size in (16, 2)
        )
        layers, before = [], 16 * count + workloads.NUMERIC_COLUMNS
        for units in (256, 128, 64):
            layers += nn.Linear(before, units), nn.ReLU()
            before = units
        self.head = nn.Sequential(*layers, nn.Linear(before, 2))

    def forward(self, features):
        ids = [features[f"id{n}"][:, 0] % workloads.BUCKETS for n in range(len(self.deep))]
        deep, wide = (
            [table(each) for table, each in zip(tables, ids, strict=True)]
            for tables in (self.deep, self.wide)
        )
        return self.head(torch.cat([features["numbers"], *deep], 1)) + sum(wide)


def momentum(weights):
    return torch.optim.SGD(weights, 0.001, 0.9)


NETWORKS = {
    "mlp": (mlp, momentum),
    "cnn": (cnn, momentum),
    "resnet": (resnet, momentum),
    "transformer": (Transformer, momentum),
    "bert-base": (BertBase, lambda weights: torch.optim.AdamW(weights, 2e-5, fused=True)),
    "resnet-50": (resnet_50, momentum),
    "lstm-tagger": (LstmTagger, lambda weights: torch.optim.Adam(weights, fused=True)),
    "wide-and-deep": (WideAndDeep, lambda weights: torch.optim.Adagrad(weights, 0.01)),
}


def batches_of(workload):
    features, labels = workload.examples()
    for start in range(0, len(labels), workload.batch):
        rows = slice(start, start + workload.batch)
        batch = {key: torch.from_numpy(value[rows]) for key, value in features.items()}
        yield batch, torch.from_numpy(labels[rows])


def main(name, how):
    workload, (make, optimizer_of) = workloads.WORKLOADS[name], NETWORKS[name]
    batches, started, ends = list(batches_of(workload)), time.time(), []
    net = make().to(memory_format=torch.channels_last)
    optimizer = optimizer_of(net.parameters())
    forward = torch.compile(net) if how == "compiled" else net
    for step in range(workload.steps):
        features, labels = batches[step % len(batches)]
        optimizer.zero_grad()
        functional.cross_entropy(forward(features), labels).backward()
        if name == "bert-base":
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        ends.append(time.time())
    workloads.report(started, ends)


if __name__ == "__main__":
    main(*sys.argv[1:])
