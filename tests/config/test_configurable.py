import pickle

import pytest

from uniloader import CfgNode, configurable

CFG = CfgNode({"X": 1})


class Point:
    @configurable
    def __init__(self, x, y=0):
        self.xy = x, y

    @classmethod
    def from_config(cls, cfg, scale=1):
        return {"x": cfg.X * scale, "y": 5}


class Greedy(Point):
    @classmethod
    def from_config(cls, cfg, **rest):
        return {"x": rest}


def test_every_way_to_call_a_constructor():
    assert Point(x=7).xy == Point(7).xy == (7, 0)
    assert Point(CFG).xy == Point(cfg=CFG).xy == (1, 5)
    assert Point(CFG, 3).xy == Point(CFG, scale=3).xy == (3, 5)
    assert Point(CFG, x=2).xy == (2, 5)
    assert Greedy(CFG, y=2).xy == ({"y": 2}, 0)
    assert pickle.loads(pickle.dumps(Point(CFG))).xy == (1, 5)


def test_a_function():
    @configurable(from_config=Point.from_config)
    def add(x, y):
        return x + y

    assert (add(1, 2), add(CFG), add(CFG, scale=2, y=0)) == (3, 6, 2)
    assert add.from_config(CFG) == {"x": 1, "y": 5}


def test_misuse_is_explained():
    class Bare:
        @configurable
        def __init__(self): ...

    with pytest.raises(TypeError, match="needs a from_config"):
        Bare(CFG)
    with pytest.raises(TypeError, match="from_config=f"):
        configurable(len)
