import csv
import io
import random

import pytest

from support.images import encoded, noise
from tpu_trainer import UsageError
from tpu_trainer.input.sources import csv_parser, files, open_source

NAMES = ["a.jpg", "b é.JPG", "c [1].png"]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "train_images").mkdir()
    for name in NAMES:
        (tmp_path / "train_images" / name).write_bytes(encoded(noise(0)))

    def read(text, encoding="utf-8", name="train.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        source = open_source(str(tmp_path), None)
        examples = source.examples("train")
        return [(each.name.rpartition("/")[2], source.class_names[each.label]) for each in examples]

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("image_id,label\na.jpg,1\nb é.JPG,0\nc [1].png,2\n", "utf-8"),
        ("image_id;label\r\na.jpg;1\r\nb é.JPG;0\r\nc [1].png;2", "utf-8-sig"),
        ("Leaves, 2020\n\nImage ID\tLABEL\nA.JPG\t1\n\t\nb é\t0\nc [1].png\t2.0\n", "utf-16"),
        ("label, image_id\n1, train_images\\a.jpg\n0, b é.JPG\n,\n2, c [1].png\n", "cp1252"),
        ('image_id,label\na.jpg,"1,000"\nb é.JPG,"0,000"\nc [1].png,"2,000"\n', "utf-8"),
        ("image_id,label\na.jpg,1.00E+00\nb\xa0é.JPG,\uff10\nc [1].png,+2\n", "utf-8"),
    ],
)
def test_csv_files_as_people_save_them(read, text, encoding):
    assert read(text, encoding) == list(zip(NAMES, "102", strict=True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_accented_text_is_never_taken_for_another_encoding(tmp_path, encoding):
    """A statistical detector gets some of these wrong."""
    rng, path = random.Random(0), tmp_path / "labels.txt"
    words = ["ñ", "ß", "Ø", "€", "µ", "½", "ÉÉ", "café", "Ærø"]
    if encoding != "cp1252":
        words += ["猫", "кошка"]
    for _ in range(100):
        text = "".join(f"{rng.choice(words)}{n}.jpg,{rng.choice(words)}\n" for n in range(2))
        path.write_bytes(text.encode(encoding))
        assert files.read_text(str(path)) == text


def test_classes_are_named_by_the_labels_or_by_a_file_beside_them(read, tmp_path):
    assert read("file,class\na.jpg,dog\nb é.JPG,cat\n") == [("a.jpg", "dog"), ("b é.JPG", "cat")]
    (tmp_path / "label_num_to_disease_map.json").write_text(
        '{"0": "Blight", "1": "Healthy", "note": 1}'
    )
    assert read("image_id,label\na.jpg,1\n") == [("a.jpg", "Healthy")]
    with pytest.raises(UsageError, match=r"from 0 to 1; .*a\.jpg has 2"):
        read("image_id,label\na.jpg,2\n")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.jpg,0\na.jpg,1", "must have one label"),
        ("a.jpg,", "on line 2 .* has none"),
        ("a.jpg,-1", "has -1"),
        ("a.jpg,999999999", "at most 100,000 classes"),
        ("a.jpg,Cat\nc [1].png,cat", "spelt one way"),
        ("a,b.jpg,0", "line 2 .* has 3"),
        ("z.jpg,0", "none of its 1 rows"),
        ('a.jpg,0\nc [1].png,"1,000"', "line 3 .* '1,000': 1, or 1000"),
        ("a.jpg,12.000", "12, or 12000"),
        ('a.jpg,"0,000"\nb é,1\nc [1].png,"1,000"', "1, or 1000"),
    ],
)
def test_a_csv_that_would_mislead_is_refused(read, rows, message):
    with pytest.raises(UsageError, match=message):
        read(f"image_id,label\n{rows}\n")


@pytest.mark.parametrize("header", ["image_id,label,note\n{},", "image_id,label,\n{}"])
def test_a_number_that_its_comma_cuts_in_two_is_refused(read, header):
    with pytest.raises(UsageError, match="has 1,000"):
        read(header.format("a.jpg,1,000"))


def test_however_numbers_are_written_each_is_read_truly_or_refused(read):
    rng, outcomes = random.Random(0), []
    for _ in range(200):
        numbers = [rng.choice([0, 1, 2, 999, 1000, 1001, 2000]) for _ in NAMES]
        form = rng.choice(["{}", "{:,}", "{:.1f}", "{:.3f}", "{:,.2f}"])
        marks = rng.choice([{}, str.maketrans(",.", ".,")])
        texts = [form.format(number).translate(marks) for number in numbers]
        rows = "".join(f"{name};{text}\n" for name, text in zip(NAMES, texts, strict=True))
        try:
            classes = [name for _, name in read(f"image_id;label\n{rows}")]
        except UsageError:
            outcomes.append("refused")
            assert form != "{}"
        else:
            outcomes.append("read")
            assert classes in (list(map(str, numbers)), texts)
    assert outcomes.count("read") > outcomes.count("refused") > 0


def test_whatever_a_csv_writer_writes_is_read_back():
    rng = random.Random(0)
    for _ in range(300):
        rows = [
            ["x" + "".join(rng.choices('ab é,;\t|"\n', k=rng.randrange(5))) + "y" for _ in range(3)]
            for _ in range(rng.randrange(1, 5))
        ]
        text = io.StringIO()
        writer = csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=rng.choice([0, 1]))
        writer.writerows([*[["A title"], []] * rng.randrange(2), ["Label", "notes", "image_id"]])
        writer.writerows(each for row in rows for each in [row, *[[]] * rng.randrange(2)])
        parsed = csv_parser.parse(text.getvalue(), "sheet")
        assert [(row.label, row.image) for row in parsed] == [(row[0], row[2]) for row in rows]
