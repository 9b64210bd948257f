"""Laws of matrix expansion."""

import itertools
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from ci_lib.model.pipeline import Image, Matrix
from ci_lib.pipeline.axes import cell_id, completed
from ci_lib.pipeline.matrices import cells, expand, size, with_distinct_ids

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def choices(values, least=0):
    lists = st.lists(values, min_size=1, max_size=3, unique=True)
    return st.dictionaries(st.sampled_from("ABC"), lists, min_size=least)


PLAIN = choices(st.sampled_from("123"), least=1)
AWKWARD = choices(st.text("aA -./$测", max_size=3) | st.sampled_from(["..", "x" * 300, "x" * 301, "1-B.1"]))


def frozen(points):
    return {frozenset(point.items()) for point in points}


def product(axes):
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


@quick
@given(PLAIN, st.lists(PLAIN, max_size=3), st.lists(PLAIN, max_size=2))
def test_cells_are_the_product_less_excludes_plus_includes(axes, exclude, include):
    def is_excluded(point):
        return any(all(point.get(axis) in values for axis, values in one.items()) for one in exclude)

    found = expand(axes, exclude, include)
    kept = [point for point in product(axes) if not is_excluded(point)]
    assert frozen(found.points) == frozen(kept + [point for one in include for point in product(one)])
    assert len(found.points) == len(frozen(found.points)) <= size(axes, include)
    assert frozen(gap.cell.axes for gap in found.gaps) == frozen(product(axes)) - frozen(found.points)


@quick
@given(PLAIN)
def test_ids_do_not_depend_on_the_order_of_writing(axes):
    backwards = {axis: values[::-1] for axis, values in reversed(axes.items())}
    one, other = ({cell.id: cell.axes for cell in cells(expand(a).points, "")} for a in (axes, backwards))
    assert one == other


@quick
@given(st.lists(st.tuples(AWKWARD, st.sampled_from(["", "cpu", "CPU"])), min_size=1, max_size=3))
def test_an_id_is_a_safe_folder_name_for_exactly_one_cell(written):
    matrices = {
        str(number): Matrix(str(number), cells(expand(axes).points, image), Image(image) if image else None)
        for number, (axes, image) in enumerate(written)
    }
    pairs = {
        (cell.id.lower(), (matrix.image and matrix.image.name, tuple(cell.axes.items())))
        for matrix in with_distinct_ids(matrices).values()
        for cell in matrix.cells
    }
    assert len(pairs) == len({name for name, _ in pairs}) == len({cell for _, cell in pairs})
    assert all(re.fullmatch(r"\w[\w.+-]*", name) and len(name.encode()) < 128 for name, _ in pairs)


def test_newer_pairings_move_no_id_and_no_wheel():
    pair = {"cann": "9.1.0", "torch": "2.13.0"}
    assert cell_id(completed(pair)) == "cann9.1.0-torch2.13.0"
    assert cell_id(completed({**pair, "torch_npu": "2.13.0"})) == "cann9.1.0-torch2.13.0-npu2.13.0"
    assert completed({**pair, "torch": "2.10.0"})["torch_npu"] == "2.10.0.post4"
