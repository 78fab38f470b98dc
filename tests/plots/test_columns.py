"""Reading logs, also after a spreadsheet has saved them."""

import pytest

from ppg_mpi.errors import InputError
from ppg_mpi.plots.columns import read_column

LOG = "Misc/InteractCount,EpRewMean,Opt/pg\n1024,nan,0.5\n2048,1.125,0.25\n,,0.75\n3072,-2.5e-05,0.5\n"
GERMAN = LOG.replace(",", ";").replace(".", ",")
HEADER = "Misc/InteractCount;EpRewMean\n"


def read(tmp_path, content):
    path = tmp_path / "progress.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [array.tolist() for array in read_column(path, "EpRewMean")[:2]]


SAME = {
    "plain": LOG,
    "byte-order mark and CRLF": "\ufeff" + LOG.replace("\n", "\r\n"),
    "CR": LOG.replace("\n", "\r"),
    "semicolons": LOG.replace(",", ";"),
    "tabs": LOG.replace(",", "\t"),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in LOG.splitlines()),
    "padding": LOG.replace(",", " , ").replace("\n", ",,\n") + ",,,,\n",
    "a name in Windows-1252": LOG.replace("Opt/pg", "Größe").encode("cp1252"),
    "a semicolon in a name": LOG.replace("Opt/pg", "a;b"),
    "no last newline": LOG.rstrip(),
    "half a row": LOG + "4096,1",
}


@pytest.mark.parametrize("form", SAME)
def test_other_forms_of_one_log(tmp_path, form):
    assert read(tmp_path, SAME[form]) == [[2048, 3072], [1.125, -2.5e-5]]


@pytest.mark.parametrize("gap", ["nan", '""'])
def test_one_column_has_the_steps_of_the_paper(tmp_path, gap):
    assert read(tmp_path, f"EpRewMean\n1.5\n  \n{gap}\n2.125\n") == [
        [65_536, 196_608],
        [1.5, 2.125],
    ]


@pytest.mark.parametrize("content", ["", "Misc/Inter", HEADER, HEADER + "10"])
def test_a_log_with_no_row_yet(tmp_path, content):
    assert read(tmp_path, content) == [[], []]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LOG.encode("utf-16"), "not UTF-8"),
        (LOG.encode("utf-16-le"), "not UTF-8"),
        (LOG.replace(".", ","), "line 2 has more cells.*decimal point"),
        ("EpRewMean\n1,5\n", "line 2 has more cells.*decimal point"),
        (GERMAN, "line 3: '1,125' is not a plain number.*decimal point"),
        (f"My run\n{LOG}", "first line must be the header, and has: My run"),
        (LOG.replace("0.25", '"0.25'), "stray quote"),
        (HEADER + "65.000;1\n", "'65.000', which is not a step count.*thousands separator"),
        (HEADER + "10;26.530.611\n", "not a plain number"),
        (HEADER + "10;1\n;1\n", "line 3: Misc/InteractCount is '', which is not a step count"),
        (HEADER + "10;1\nTotal;1\n", "line 3: 'Total' is not a plain number"),
        (HEADER + "20;1\n10;1\n", "line 3: Misc/InteractCount falls from 20 to 10"),
        ("Iter,EpRewMean\n0,1\n", "no column Misc/InteractCount"),
        ("Misc/InteractCount,EpRewMean,EpRewMean\n0,1,2\n", "2 columns named EpRewMean"),
    ],
)
def test_what_cannot_be_read_is_explained(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_one_column_may_end_with_a_separator(tmp_path):
    assert read(tmp_path, "EpRewMean,\n1.5,\n") == [[65_536], [1.5]]
