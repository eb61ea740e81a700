"""Bad input harms nothing, and its error names the operation, the value and the way out."""

import pickle

import numpy as np
import pytest
from arrays import assert_same_bits

import shardmesh as sm

WHOLE = np.arange(48, dtype=np.float32).reshape(8, 6)


class Scene:
    def __init__(self, device_type):
        self.mesh = sm.create_mesh({"x": 2}, device_type)
        self.rows, self.columns = self.layout("x", None), self.layout(None, "x")
        self.source = sm.distribute(WHOLE, self.rows)
        self.out = sm.distribute(-WHOLE, self.columns)
        self.parts = sm.unpack(self.source)

    def layout(self, *splits, **options):
        return sm.Layout(splits, self.mesh, **options)

    def part(self, array):
        return sm.unpack(sm.distribute(array, self.layout(*[None] * array.ndim)))[1]

    def pack_with(self, array):
        return sm.pack([self.parts[0], self.part(array)], self.rows)


CASES = {
    "too few components": (
        lambda s: sm.pack(s.parts[:1], s.rows),
        r"^pack: there are 1 components.* 2 local devices; give one for each",
    ),
    "too many components": (
        lambda s: sm.pack(s.parts * 2, s.rows),
        r"^pack: there are 4 components.* 2 local devices; give one for each",
    ),
    "a component's rank": (
        lambda s: s.pack_with(WHOLE[0]),
        r"^pack: component 1 has rank 1 .*needs rank 2; give",
    ),
    "a component's shape": (
        lambda s: s.pack_with(WHOLE[:4, :5]),
        r"^pack: component 1 .* shape \(4, 5\).* gives it \(4, 6\).*; cut it",
    ),
    "a component's dtype": (
        lambda s: s.pack_with(WHOLE[:4].astype(np.int32)),
        r"^pack: component 1 has dtype int32.*float32; convert",
    ),
    "the global shape": (
        lambda s: sm.pack(s.parts, s.rows, (9, 6)),
        r"^pack: component 0 .*global shape \(9, 6\); cut it",
    ),
    "an array's rank": (
        lambda s: sm.distribute(WHOLE[0], s.rows),
        r"^distribute: shape \(6,\) has rank 1.*rank 2; give",
    ),
    "a layout's rank": (
        lambda s: sm.relayout(s.source, s.layout("x")),
        r"^relayout: shape \(8, 6\) has rank 2.*rank 1; give",
    ),
    "sizes that do not add up": (
        lambda s: sm.relayout(s.source, s.layout(sm.Split("x", sizes=[1, 2]), None)),
        r"^relayout: dimension 0 has size 8.* add up to 3; make",
    ),
    "an array of text": (
        lambda s: sm.distribute(WHOLE.astype(str), s.rows),
        r"^distribute: ndarray of dtype <U\d+ is not an array of numbers; give",
    ),
    "a cast to integers": (
        lambda s: sm.relayout(s.source, s.columns, dtype="int8"),
        r"^relayout: cannot cast float32 to int8; .*convert",
    ),
    "an unknown dtype": (
        lambda s: sm.relayout(s.source, s.columns, dtype="fp16"),
        r"unknown dtype 'fp16'; use one of .*float16",
    ),
    "an average of integers": (
        lambda s: sm.empty((8, 6), "int32", s.layout(None, None, partial={"x": "avg"})),
        r"^empty: 'avg' of int32 .*; use 'sum'",
    ),
    "axes in no order": (
        lambda s: s.layout({"x"}, None),
        r"^Layout: an entry must be a name or a sequence of names, not set",
    ),
    "an unknown axis": (lambda s: s.layout("z", None), r"^Layout: .* no axis 'z'; use"),
    "an axis used twice": (lambda s: s.layout("x", "x"), r"^Layout: axis 'x' .* twice.*; keep"),
    "a collective's axis": (
        lambda s: sm.all_gather(s.source, "z"),
        r"^all_gather: .* no axis 'z'; use",
    ),
    "a collective's axis given twice": (
        lambda s: sm.all_gather(s.source, ["x", "x"]),
        r"^all_gather: axis 'x' is given twice; give",
    ),
    "malformed text": (
        lambda s: sm.Layout("sharding_specs:x, mesh:|x=two|*CPU"),
        r"^Layout: expected an axis size .* found 'two.* offset 26",
    ),
    "a malformed proto": (
        lambda s: sm.Layout(b"\xff\xff"),
        r"^Layout: these 2 bytes are not a serialized LayoutProto; pass",
    ),
    "a negative size": (
        lambda s: sm.empty((-1, 6), "float32", s.rows),
        r"^empty: shape \(-1, 6\) has a negative size; sizes are 0 or more",
    ),
    "a size above 64 bits": (
        lambda s: sm.empty((2**64, 6), "float32", s.rows),
        r"^empty: shape overflows 64 bits; check",
    ),
    "sizes whose product wraps to zero": (
        lambda s: sm.empty((2**32, 2**32), "float32", s.rows),
        r"^empty: .*\(4294967296, 4294967296\) overflows .*; check",
    ),
    "a negative cap": (
        lambda s: sm.relayout(s.source, out=s.out, max_scratch=-1),
        r"^relayout: max_scratch is -1; give",
    ),
    "out is the source": (
        lambda s: sm.relayout(s.source, out=s.source),
        r"^relayout: component . of the destination overlaps .* source; write to separate",
    ),
    "out is the source in another order": (
        lambda s: sm.relayout(s.source, out=sm.pack(s.parts[::-1], s.rows)),
        r"^relayout: component . of the destination overlaps .* source; write to separate",
    ),
    "out repeats a component": (
        lambda s: sm.relayout(s.source, out=sm.pack(sm.unpack(s.out)[:1] * 2, s.columns)),
        r"^relayout: component . of the destination overlaps .* destination; write to separate",
    ),
    "out's shape": (
        lambda s: sm.relayout(s.source, out=sm.transpose(s.out)),
        r"^relayout: the source has shape \(8, 6\).* \(6, 8\); make them equal",
    ),
    "out's dtype": (
        lambda s: sm.relayout(s.source, out=s.out, dtype="float16"),
        r"^relayout: dtype is float16.* holds float32; leave dtype out",
    ),
    "out's layout": (
        lambda s: sm.relayout(s.source, s.rows, out=s.out),
        r"^relayout: the layout is .*\[x,_\], but out has .*\[_,x\]; leave the layout out",
    ),
    "more layouts than outs": (
        lambda s: sm.relayout([s.source], [s.columns, s.rows], out=[s.out]),
        r"^relayout: there are 1 tensors and 2 layouts; give one for each",
    ),
    "a collective's dimension": (
        lambda s: sm.all_to_all(s.source, "x", -3),
        r"^all_to_all: shape \(8, 6\) has no dimension -3; count from 0",
    ),
    "an array for a DTensor": (
        lambda s: sm.relayout(WHOLE, s.columns),
        r"^relayout: a source must be a DTensor \(see distribute.*not numpy.ndarray",
    ),
    "a GPU's number for a stream": (
        lambda s: sm.relayout(s.source, out=s.out, stream=3),
        r"^stream: 3 is not a CUDA stream's handle; pass",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_and_all_stays_usable(device_type, case):
    scene = Scene(device_type)
    call, message = CASES[case]
    with pytest.raises(sm.InvalidArgumentError, match=message):
        call(scene)
    assert_same_bits(scene.out.numpy(), -WHOLE)
    assert_same_bits(sm.relayout(scene.source, out=scene.out).numpy(), WHOLE)


@pytest.mark.gpu
def test_components_on_the_wrong_device_are_refused():
    host, gpu = Scene("CPU"), Scene("GPU")
    with pytest.raises(sm.InvalidArgumentError, match=r"^pack: component 1 is on the CPU.*; pack"):
        sm.pack([gpu.parts[0], host.parts[1]], gpu.rows)
    with pytest.raises(sm.InvalidArgumentError, match=r"^pack: component 0 is on GPU 0.*; pack"):
        sm.pack(gpu.parts, host.rows)
    with pytest.raises(sm.InvalidArgumentError, match=r"uses GPU:8, but .* has 8; use fewer"):
        sm.create_mesh({"x": 9}, "GPU")
    assert_same_bits(sm.relayout(host.source, out=gpu.out).numpy(), WHOLE)


def test_a_view_that_shares_one_element_with_the_source_is_refused():
    layout = sm.Layout([None], sm.create_mesh({"x": 1}))
    memory = np.arange(16)
    evens = sm.pack([memory[0:8:2]], layout)
    with pytest.raises(sm.InvalidArgumentError, match="overlaps"):
        sm.relayout(evens, out=sm.pack([memory[6:10]], layout))
    sm.relayout(evens, out=sm.pack([memory[1:9:2]], layout))
    assert memory[:10].tolist() == [0, 0, 2, 2, 4, 4, 6, 6, 8, 9]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol_takes_values_and_refuses_memory(protocol):
    scene = Scene("CPU")
    for value in (scene.mesh, scene.rows, sm.Split("x", block=2)):
        assert pickle.loads(pickle.dumps(value, protocol)) == value
    assert (
        pickle.loads(pickle.dumps(scene.source, protocol)).numpy() == scene.source.numpy()
    ).all()
    for holder in (scene.source[1:], scene.parts[0], sm.Transfer(scene.source, scene.out)):
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(holder, protocol)


def test_no_property_reads_an_object_that_was_never_constructed():
    classes = [kind for kind in vars(sm._core).values() if type(kind) is type(sm.Mesh)]
    properties = [
        (kind, name)
        for kind in classes
        for name in dir(kind)
        if isinstance(getattr(kind, name), property)
    ]
    assert {(sm.Mesh, "size"), (sm.DTensor, "layout")} <= set(properties)
    for kind, name in properties:
        with pytest.raises(sm.InvalidArgumentError, match="has not been constructed"):
            getattr(kind.__new__(kind), name)


def test_an_object_that_was_never_constructed_is_refused_as_an_argument():
    scene = Scene("CPU")
    for call in (
        lambda: sm.relayout(sm.DTensor.__new__(sm.DTensor), scene.rows),
        lambda: sm.relayout(scene.source, sm.Layout.__new__(sm.Layout)),
        lambda: sm.pack([sm.Tensor.__new__(sm.Tensor)] * 2, scene.rows),
        lambda: sm.Layout(["x"], sm.Mesh.__new__(sm.Mesh)),
        lambda: sm.Transfer.__new__(sm.Transfer).run(),
    ):
        with pytest.raises(sm.InvalidArgumentError, match="has not been constructed"):
            call()


def test_a_subclass_can_use_itself_only_after_its_base_is_constructed():
    class Early(sm.Mesh):
        def __init__(self, text):
            with pytest.raises(sm.InvalidArgumentError, match="has not been constructed"):
                repr(self)
            super().__init__(text)

    assert Early("x=2") == sm.Mesh("x=2")
