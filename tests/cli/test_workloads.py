"""Workload tables in the CSV dialects that spreadsheets write."""

import pytest

from jconv.benchmarking import workloads

TABLE_TEXT = (
    "name,spatial,cin,cout,kernel,stride,transposed\nup,8x6,4,2,3x3,2,1\nline,20,3,5,4,,0\n"
)


@pytest.fixture
def read_table(tmp_path):
    def write_and_read(content):
        path = tmp_path / "layers.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return workloads.read_workloads(path, on_cpu=True)

    return write_and_read


def test_table_is_parsed_into_geometries(read_table):
    up, line = read_table(TABLE_TEXT)
    assert (up.name, up.transposed, line.transposed) == ("up", True, False)
    assert [up.geometry.get_shape(tensor) for tensor in "ywx"] == [
        (1, 8, 6, 4),
        (3, 3, 2, 4),
        (1, 16, 12, 2),
    ]
    assert [line.geometry.get_shape(tensor) for tensor in "xwy"] == [
        (1, 20, 3),
        (4, 3, 5),
        (1, 20, 5),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + TABLE_TEXT.replace("\n", "\r\n"),
        TABLE_TEXT.replace("\n", "\r"),
        "\n" + TABLE_TEXT.replace("\n", "\n,,,,,,\n\n"),
        TABLE_TEXT.replace(",", " , "),
        TABLE_TEXT.replace(",", ";"),
        TABLE_TEXT.replace(",", "\t").replace("\t0", "\t0.0"),
        TABLE_TEXT.replace("\n", ",notes\n"),
        TABLE_TEXT.replace("\n", ",,\n"),
        TABLE_TEXT.replace("name,spatial", "Name,SPATIAL").replace("8x6", '"8 × 6"'),
        TABLE_TEXT.replace(",1\n", ",TRUE\n").replace(",20,", ",20.0,").replace("3x3", "3"),
    ],
)
def test_csv_dialects_are_equivalent(read_table, content):
    assert read_table(content) == read_table(TABLE_TEXT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lists no layers"),
        (TABLE_TEXT.encode("utf-16"), "not CSV in UTF-8"),
        ("My layers\n" + TABLE_TEXT, "line 1: .* lacks spatial.* the first row must name"),
        (
            TABLE_TEXT.replace("stride", "strides"),
            "column='strides' is unknown; did you mean 'stride'",
        ),
        (TABLE_TEXT.replace("stride", "cin"), "'cin' appears twice"),
        (TABLE_TEXT.replace(",20,", ",1.000,"), "line 3: spatial='1.000' must be an integer"),
        (TABLE_TEXT.replace(",20,", ",1,000,"), "line 3: the cell '0' has no column name"),
        (TABLE_TEXT.replace("3x3", "3x3x3"), "line 2: kernel='3x3x3' .* 2 of them"),
        (TABLE_TEXT.replace(",4,2,", ",0,2,"), "line 2: cin='0' must be at least 1"),
        (TABLE_TEXT.replace(",4,2,", ",,2,"), "line 2: no value for cin"),
        (TABLE_TEXT.replace(",,0", ""), "line 3: the row has 5 cells"),
    ],
)
def test_invalid_table_error_names_the_line_and_column(read_table, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(content)


def test_bundled_suite_has_a_batch_for_each_platform():
    cpu, accelerator = (
        workloads.read_workloads(workloads.SUITE_PATH, on_cpu) for on_cpu in (True, False)
    )
    assert len(cpu) == 30
    assert (cpu[0].geometry.batch, accelerator[0].geometry.batch) == (8, 128)
