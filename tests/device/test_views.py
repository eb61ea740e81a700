"""unfuse and transpose: other views of the same memory."""

import numpy as np
import pytest

import shardmesh as sm

WHOLE = np.arange(16 * 3, dtype=np.float32).reshape(16, 3)


def layout(text, device_type="CPU"):
    return sm.Layout(f"x=2,y=2@{device_type}:{text}")


@pytest.mark.parametrize(
    ("fused", "part", "sizes"),
    [
        ("[x(segments=8+5+3),y]", "[x,y]", None),
        ("[y*x(balanced,segments=8+5+3),_]", "[y*x(balanced),_]", [8, 5, 3]),
        ("[x*y(block=4,segments=8+5+3,repeat),_]", "[x*y(block=4,repeat),_]", None),
        ("[_,x*y]", "[_,x*y]", [8, 5, 3]),
        ("[x(segments=8+5+3),_]{sum:y}", "[x,_]{sum:y}", None),
    ],
)
def test_parts_read_and_write_the_fused_memory(fused, part, sizes, device_type):
    tensor = sm.distribute(WHOLE, layout(fused, device_type))
    parts, values = sm.unfuse(tensor, -2, sizes), np.split(WHOLE, [8, 13])
    assert [p.layout for p in parts] == [layout(part, device_type)] * 3
    assert [p.numpy().tolist() for p in parts] == [v.tolist() for v in values]
    sm.relayout([sm.distribute(-v, layout("[_,y]", device_type)) for v in values], out=parts)
    np.testing.assert_array_equal(tensor.numpy(), -WHOLE)


def test_a_transposed_view_reads_and_writes_the_same_memory(device_type):
    whole = WHOLE.reshape(2, 8, 3)
    tensor = sm.distribute(whole, layout("[_,x(segments=5+3),y]", device_type))
    np.testing.assert_array_equal(sm.transpose(tensor).numpy(), whole.T)
    view = sm.transpose(tensor, [1, -1, 0])
    assert view.layout == layout("[x(segments=5+3),y,_]", device_type)
    sm.relayout(sm.distribute(-whole.transpose(1, 2, 0), layout("[_,_,y]", device_type)), out=view)
    np.testing.assert_array_equal(tensor.numpy(), -whole)


def test_views_on_a_single_device_stay_read_only():
    frozen = np.broadcast_to(WHOLE, WHOLE.shape)
    tensor = sm.pack([frozen], sm.Layout(sm.Mesh(single_device="CPU:0")))
    view = sm.unfuse(sm.transpose(tensor), 1, [10, 0, 6])[2]
    np.testing.assert_array_equal(view.numpy(), WHOLE[10:].T)
    assert sm.unpack(view)[0].read_only


@pytest.mark.parametrize(
    ("text", "call", "reason"),
    [
        ("[x,_]", lambda t: sm.unfuse(t, 0, [8, 8]), "across the parts"),
        ("[x(segments=12+4),_]", lambda t: sm.unfuse(t, 0, [8, 8]), "across the parts"),
        ("[x,_]", lambda t: sm.unfuse(t, 1), "add up to 3"),
        ("[x,_]", lambda t: sm.unfuse(t, 1, [1, 1]), "add up to 3"),
        ("[x,_]", lambda t: sm.unfuse(t, 1, [4, -1]), "add up to 3"),
        ("[x,_]", lambda t: sm.unfuse(t, 2), "no dimension 2"),
        ("[x,_]", lambda t: sm.transpose(t, [0, -2]), "each dimension once"),
        ("[x,_]", lambda t: sm.transpose(t, [0]), "each dimension once"),
    ],
)
def test_impossible_views_are_refused(text, call, reason):
    with pytest.raises(sm.InvalidArgumentError, match=reason):
        call(sm.distribute(WHOLE, layout(text)))
