"""Recipes as format 1 printed them. Users keep such text, so never regenerate it: it must open in every release."""

import torch
import torch.nn.functional as F

import tfuse


def add_norm(x, residual, weight):
    h = x + residual
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * weight


def scores(x, w):
    h = F.layer_norm(x, x.shape[1:]) @ w
    return h.softmax(1), F.gelu(h).cumsum(1)


STORED = [
    (
        add_norm,
        ((24, 96), (24, 96), (96,)),
        [
            tfuse.Recipe(
                {
                    "add_0 rsqrt_0 mul_1": lambda schedule: (
                        schedule.reset()
                        .split("i", 8)
                        .parallelize("i.inner", "lane")
                        .parallelize("i.outer", "grid")
                        .parallelize("j", "lane")
                        .warps(4)
                    ),
                },
                format=1,
            ),
            tfuse.Recipe(
                {
                    "sum_0 add_0": lambda schedule: (
                        schedule.reset().parallelize("i", "lane").parallelize("j", "lane").warps(4)
                    ),
                },
                backward=True,
                format=1,
            ),
        ],
    ),
    (
        scores,
        ((24, 96), (96, 40)),
        [
            tfuse.Recipe(
                {
                    "layer_norm.where_0 layer_norm.rsqrt_0 layer_norm.mul_0": lambda schedule: (
                        schedule.reset()
                        .split("i", 16)
                        .parallelize("i.inner", "lane")
                        .parallelize("i.outer", "grid")
                        .parallelize("j", "lane")
                        .warps(4)
                    ),
                    "softmax_0 softmax.reciprocal_0 softmax.mul_0 cumsum_0": lambda schedule: (
                        schedule.reset()
                        .split("i", 8)
                        .parallelize("i.inner", "lane")
                        .parallelize("i.outer", "grid")
                        .parallelize("j", "lane")
                        .warps(4)
                    ),
                },
                format=1,
            ),
            tfuse.Recipe(
                {
                    "cumsum.scan_0": lambda schedule: (
                        schedule.reset()
                        .split("i", 16)
                        .parallelize("i.inner", "lane")
                        .parallelize("i.outer", "grid")
                        .parallelize("j", "lane")
                        .warps(4)
                    ),
                    "add_0": lambda schedule: (
                        schedule.reset()
                        .split("i", 8)
                        .parallelize("i.inner", "lane")
                        .parallelize("i.outer", "grid")
                        .parallelize("j", "lane")
                        .warps(4)
                    ),
                    "layer_norm_backward_2": lambda schedule: (
                        schedule.reset()
                        .split("i", 8)
                        .parallelize("i.inner", "lane")
                        .parallelize("i.outer", "grid")
                        .parallelize("j", "lane")
                        .warps(4)
                    ),
                },
                backward=True,
                format=1,
            ),
        ],
    ),
]


def gelu_layer(x, w, u):
    return F.gelu(x @ w) @ u


GELU_IN_BFLOAT16 = [
    tfuse.Recipe(
        {
            "gelu.mul_2": lambda schedule: (
                schedule.reset()  # for gelu.mul_2: i < 64, j < 128
                .merge("i", "j")
                .split("i*j", 1024)
                .parallelize("i*j.inner", "lane")
                .parallelize("i*j.outer", "grid")
                .warps(4)
            ),
        },
        format=1,
    ),
    tfuse.Recipe(
        {
            "gelu_backward.mul_6": lambda schedule: (
                schedule.reset()  # for gelu_backward.mul_6: i < 64, j < 128
                .merge("i", "j")
                .split("i*j", 1024)
                .parallelize("i*j.inner", "lane")
                .parallelize("i*j.outer", "grid")
                .warps(4)
            ),
        },
        backward=True,
        format=1,
    ),
]
