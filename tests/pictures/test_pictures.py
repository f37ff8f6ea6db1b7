"""Each picture is read back from its SVG, and compared with what the algebra and the atoms give."""

import io
import subprocess
import sys
import time
from itertools import product
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.console import Console

import cute
from cute.cli import main
from cute.nvgpu import warp, warpgroup

F16, F32 = cute.Float16, cute.Float32
MMA = warp.MmaF16BF16Op(F16, F32, (16, 8, 16))


def tables(picture):
    """For each table, {(row, column): (text, detail, colour)}, by where each is drawn."""
    found = []
    for group in ElementTree.fromstring(picture.svg).findall("{*}g"):
        boxes, *layers = group.findall("{*}g")[:3]
        width, height = int(boxes[0].get("width")), int(boxes[0].get("height"))
        fills, texts, details = (
            {
                (int(e.get("y")) // height, int(e.get("x")) // width): e.text or e.get("fill")
                for e in layer
            }
            for layer in (boxes, *layers)
        )
        found.append({at: (texts[at], details.get(at), fills[at]) for at in fills})
    return found


def holders(partition, threads, shape):
    """The labels that a picture should have, from each thread's partition of the coordinates."""
    labels = {}
    for thread in range(threads):
        for value, at in enumerate(partition(thread, cute.make_identity_tensor(shape))):
            first = labels.get(at)
            labels[at] = (
                (first[0], first[1].rstrip("+") + "+") if first else (f"T{thread}", f"V{value}")
            )
    return labels


def labels(table):
    return {at: cell[:2] for at, cell in table.items()}


def test_a_layout_shows_each_offset_at_its_coordinate():
    layout = cute.make_layout(((2, 2), (3, 2), (1, 3)), stride=((3, -12), (1, 0), (0, 50)))
    drawn = tables(cute.picture(layout))
    assert [{at: int(cell[0]) for at, cell in table.items()} for table in drawn] == [
        {(i, j): layout(i, j, k) for i, j in product(range(4), range(6))} for k in range(3)
    ]
    assert str(cute.picture("4:3")).splitlines()[2].split() == ["0", "0", "3", "6", "9"]
    assert tables(cute.picture("(2,3):(1@1,1@0)"))[0][1, 2][0] == "(2,1)"


@pytest.mark.parametrize("dtype", [cute.Int4, cute.Int8, F16, F32, cute.Float64])
def test_colours_are_banks(dtype):
    (table,) = tables(cute.picture("S<3,3,3> o 0 o (8,64):(64,1)", dtype=dtype))
    colours = {}
    for (row, column), (offset, bank, colour) in table.items():
        assert int(offset) == row * 64 + (column ^ row << 3)
        assert bank == f"b{int(offset) * dtype.width // 8 % 128 // 4}"
        assert colours.setdefault(bank, colour) == colour
    assert len(set(colours.values())) == len(colours) >= 16


def test_a_swizzle_of_bytes_is_drawn_on_its_elements(tmp_path):
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, F16)
    expected = tables(cute.picture("S<3,3,3> o 0 o (8,64):(64,1)", dtype=F16))
    file = tmp_path / "traced.svg"

    @cute.kernel
    def kernel():
        cute.picture(cute.utils.SmemAllocator().allocate_tensor(F16, atom)).save(file)

    cute.compile(cute.jit(lambda: kernel().launch()))
    assert tables(SimpleNamespace(svg=file.read_text())) == tables(cute.picture(atom)) == expected
    assert tables(cute.picture(str(atom))) == expected
    (pieces,) = tables(cute.picture(cute.make_swizzle(3, 3, 3)))
    assert pieces == {(i, j): expected[0][i, 8 * j] for i, j in product(range(8), repeat=2)}


def test_the_text_of_a_tensor_is_drawn_as_the_tensor_is(capsys):
    rows, swizzle = cute.Layout((8, 64), (64, 1)), cute.make_swizzle(3, 4, 3)

    @cute.kernel
    def kernel():
        allocate = cute.utils.SmemAllocator().allocate_tensor
        for tensor in (
            allocate(F16, rows),
            allocate(F16, rows, swizzle=swizzle),
            allocate(F32, cute.make_composed_layout(swizzle, 0, rows)),
            cute.local_tile(cute.make_identity_tensor((4, 4)), (2, 2), (1, 1)),
        ):
            print(tables(cute.picture(tensor)) == tables(cute.picture(str(tensor))))

    cute.compile(cute.jit(lambda: kernel().launch()))
    assert capsys.readouterr().out.split() == ["True"] * 4
    expected = tables(cute.picture("S<3,3,3> o 0 o (8,64):(64,1)", dtype=F16))
    for printed in (
        "tensor<ptr<f16, smem, align<1024>, S<3,4,3>>(0x400) o (8,64):(64,1)>",
        "smem_ptr[16b](0x400) o Sw<3,3,3> o _0 o (8,64):(64,1)",
    ):
        assert tables(drawn := cute.picture(printed)) == expected and "guess" not in str(drawn)


@pytest.mark.parametrize("permutation", [None, (32, cute.make_layout((8, 2, 2), (1, 16, 8)), 16)])
def test_an_mma_shows_the_partitions_of_its_threads(permutation):
    mma = cute.make_tiled_mma(MMA, (2, 2, 1), permutation)
    m, n, k = map(mma.get_tile_size, range(3))
    a, b, c = map(labels, tables(cute.picture(mma)))
    assert a == holders(lambda t, x: mma.get_slice(t).partition_A(x), 128, (m, k))
    assert c == holders(lambda t, x: mma.get_slice(t).partition_C(x), 128, (m, n))
    turned = {at[::-1]: label for at, label in b.items()}
    assert turned == holders(lambda t, x: mma.get_slice(t).partition_B(x), 128, (n, k))


def test_wgmma_says_which_operands_no_thread_holds():
    drawn = cute.picture(cute.make_mma_atom(warpgroup.MmaF16BF16Op(F16, F32, (64, 256, 16))))
    assert len(tables(drawn)) == 1 and "No thread holds B" in str(drawn)
    assert "32 of 64 rows and 64 of 256 columns" in str(drawn)


def test_a_copy_shows_both_sides():
    atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(num_matrices=4), F16)
    copy = cute.make_tiled_copy_A(atom, cute.make_tiled_mma(MMA))
    source, destination = map(labels, tables(cute.picture(copy)))
    assert source == holders(lambda t, x: copy.get_slice(t).partition_S(x), 32, (16, 16))
    assert destination == holders(lambda t, x: copy.get_slice(t).partition_D(x), 32, (16, 16))
    # As the PTX ISA has it: a lane names each row, and four lanes receive it.
    source, destination = map(labels, tables(cute.picture(atom)))
    for i, j in product(range(32), range(8)):
        assert source[i, j] == (f"T{i}", f"V{j}")
        assert destination[i, j] == (f"T{i % 8 * 4 + j // 2}", f"V{i // 8 * 2 + j % 2}")


def test_elements_with_no_thread_or_several_are_marked():
    (table,) = tables(cute.picture("((2,2),2):((0,1),4)", tile=(2, 3)))
    assert [table[at][:2] for at in ((1, 0), (0, 1), (0, 2))] == [
        ("T2", "V0+"),
        ("-", None),
        ("T0", "V1+"),
    ]


def test_a_huge_layout_is_cut_quickly_and_visibly():
    started = time.process_time()
    drawn = cute.picture((10**6, 10**6, 1000), limit=(3, 5))
    assert [len(table) for table in tables(drawn)] == [15] * 4
    for text in (str(drawn), drawn.svg):
        assert "..." in text and "3 of 1,000,000 rows" in text
    assert time.process_time() - started < 0.5


@pytest.mark.parametrize(
    ("pasted", "clean"),
    [
        (" (4, 8) : (8, 1)\r\n", "(4,8):(8,1)"),
        ("(_4,_8):(_8,_-1)", "(4,8):(8,-1)"),
        ("`(4,\u00a08):(\u22128,1)`.", "(4,8):(-8,1)"),
        ("\ufeff\uff084\uff0c8\uff09\uff1a(8,1)", "(4,8):(8,1)"),
        ("(4,):(2,)", "(4):(2)"),
        ("(4, 8)", "(4,8):(1,4)"),
        ('!cute.layout<"(4,8):(8,1)">', "(4,8):(8,1)"),
        ("Layout<Shape <_4,Shape<_2,Int<3>>>, Stride<_1,Stride<_4,_8> > >", "(4,(2,3)):(1,(4,8))"),
        ("cute::Layout<cute::Shape<_4,_8>>", "(4,8):(1,4)"),
        ("gmem_ptr[32b](0x7f12a0) o (_4,8):(8,_1)", "(4,8):(8,1)"),
        ("gmem_ptr[32b](0x7f12a0) o (_4,8):(8,_1):", "(4,8):(8,1)"),
        ("tensor<ptr<f32, gmem, align<16>> o (4,8):(8,1)>", "(4,8):(8,1)"),
        ("tAgA: (4,8):(8,1)", "(4,8):(8,1)"),
        ("rows = cute.make_layout((4, (2, 3)), stride=(6, (3, 1)))", "(4,(2,3)):(6,(3,1))"),
        ("Layout((4, 8))", "(4,8):(1,4)"),
        ("make_layout(make_shape(_4{}, Int<8>{}), make_stride(8, _1{}));", "(4,8):(8,1)"),
        ("using Rows = Layout<Shape<_4,_8>, Stride<_8,_1>>;", "(4,8):(8,1)"),
        ("cute::Layout<cute::tuple<C<4>, C<8> >, cute::tuple<C<8>, C<1> > >", "(4,8):(8,1)"),
        ("TV Layout A: (4,8):(8,1)  // rows", "(4,8):(8,1)"),
        ("make_layout(Shape<_4,Shape<_2,_3>>{}, LayoutRight{})", "(4,(2,3)):(6,(3,1))"),
        (">>> cute.make_ordered_layout((4, 8), order=(1, 0))", "(4,8):(8,1)"),
        ("ArithTuple(_0,2) o (_4,_8):(_1@0,_1@1)", "tensor<(0,2) o (4,8):(1@0,1@1)>"),
        (
            "using Atom = decltype(composition(Swizzle<3,3,3>{}, Layout<_8, _64>{}));",
            "S<3,3,3> o 0 o 8:64",
        ),
        (
            "cute.make_composed_layout(cute.make_swizzle(3, 3, 3), 8, cute.make_layout(8, 64))",
            "S<3,3,3> o 8 o 8:64",
        ),
        ("Swizzle<3, 4, 3>", "S<3,4,3>"),
        ("Sw<3,3,3> o _0 o (_8,_64):(_64,_1)", "S<3,3,3> o 0 o (8,64):(64,1)"),
        ("Sw<3,3,3> \u2218 (8,64):(64,1)", "S<3,3,3> o 0 o (8,64):(64,1)"),
        ("Sw<3,4,3> o smem_ptr[16b](unset) o _8:_64", "S<3,4,3> o smem_ptr[16b] o 0 o 8:64"),
        ("Sw<3,4,3>_smem_ptr[16b](0x7f00) o _8:_64", "S<3,4,3> o smem_ptr[16b] o 0 o 8:64"),
    ],
)
def test_pasted_text_is_read_as_clean_text_is(pasted, clean):
    assert str(cute.picture(pasted)).splitlines()[0] == clean
    assert cute.picture(pasted).svg == cute.picture(clean).svg


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "cannot read"),
        (["(4,8):(8,1"], "its end"),
        (["(4 8):(8,1)"], "column 4"),
        (["1_000:1"], "cannot read"),
        (["N:1"], "cannot read"),
        (["make_layout((4,8), rows)"], "cannot read"),
        (["composition((4,8):(8,1), 4:2)"], "cannot read"),
        (["2\u2074:1"], "cannot read"),
        (["(4,8):(8,1,2)"], "not nested like"),
        (["(?,8):(8,1)"], "run time"),
        (["(0,8):(8,1)"], "no elements"),
        (["(" * 9000], "nest"),
        (["1" * 10**6], "characters long"),
        (["(4,8):(1@0,1@1)", "--dtype", "f16"], "coordinates"),
        (["S<3,4,3> o smem_ptr[16b] o 8:1", "--dtype", "f32"], "16 bits, not of 32"),
        (["8:1", "--dtype", "f17"], "not a type"),
        (["8:1", "--limit", "1000,4"], "from 1 to 256"),
        (["8:1", "--tile", "2,4"], "not a thread-value layout"),
        (["(4,8):(8,1)", "--tile", "4x4"], "index 31"),
        (["(4,8):(8,1)", "--tile", "big"], "cannot read --tile"),
        (["(99999,99999):(0,0)", "--tile", "4"], "values in all"),
        (["8:1", "--svg", "picture.png"], "not an SVG"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause, capsys):
    assert main(["show", *arguments]) == 1
    message = capsys.readouterr().err
    assert cause in message and "Fix: " in message and ".py" not in message


def test_what_cannot_be_drawn_is_refused():
    for x in (np.zeros(3), None, MMA):
        with pytest.raises(cute.ArgumentError, match="cannot draw"):
            cute.picture(x)


def test_the_command_prints_or_saves(tmp_path, capsys):
    assert main(["show", "(4,", "8):(8,", "1)", "--tile", "(8, 4)"]) == 0
    assert capsys.readouterr().out == f"{cute.picture('(4,8):(8,1)', tile=(8, 4))}\n"
    file = tmp_path / "my swizzle.svg"
    assert main(["show", "Sw<3,3,3>", "--dtype", "torch.bfloat16", "--svg", str(file)]) == 0
    assert ElementTree.parse(file).find("{*}title").text == "S<3,3,3>"
    assert main(["show", "4:1", "--svg", "-"]) == 0
    assert capsys.readouterr().out == cute.picture("4:1").svg


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("half", cute.Float16),
        ("cutlass::half_t", cute.Float16),
        ("__nv_bfloat16", cute.BFloat16),
        ("torch.float", cute.Float32),
        ("uint8_t", cute.Uint8),
        ("double", cute.Float64),
    ],
)
def test_the_command_takes_the_types_of_cuda_and_torch(spelling, dtype, capsys):
    assert main(["show", "(8,8):(8,1)", "--dtype", spelling]) == 0
    assert capsys.readouterr().out == f"{cute.picture('(8,8):(8,1)', dtype=dtype)}\n"


def test_a_terminal_gets_colour_and_every_column():
    console = Console(
        file=io.StringIO(), width=40, force_terminal=True, color_system="truecolor", record=True
    )
    console.print(cute.picture("(1,20):(0,100)"))
    assert console.file.getvalue().count("48;2;") == 20
    lines = console.export_text().splitlines()
    assert max(map(len, lines)) <= 40
    assert [int(n) for line in lines[2::2] for n in line.split()[1:]] == list(range(0, 2000, 100))


def test_a_terminal_of_16_colours_still_tells_hues_apart():
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard")
    console.print(cute.picture("S<3,3,3>"))
    assert all(f";{code}m" in console.file.getvalue() for code in range(101, 107))


def test_a_notebook_gets_a_picture_or_else_the_text():
    layout, swizzle = cute.make_layout((4, 8)), cute.make_swizzle(2, 0, 2)
    for x in (
        layout,
        swizzle,
        cute.make_composed_layout(swizzle, 0, layout),
        cute.make_tiled_mma(MMA),
    ):
        assert x._repr_svg_() == cute.picture(x)._repr_svg_() == cute.picture(x).svg
    assert cute.make_layout((cute.sym_int(), 8))._repr_svg_() is None


def test_drawing_a_layout_loads_no_compiler():
    script = (
        "import cute, sys; assert 'cute.pictures' not in sys.modules;"
        "cute.picture('(4,8):(8,1)').svg; assert 'mlir' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
