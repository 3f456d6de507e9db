"""A small site with three topics, duplicated content, and text that needs HTML escaping."""

from html import escape

from PIL import Image

from tests.support import runs

INJECTION_TEXT = '<script>window.ran=1</script><img src=x onerror="window.ran=1">\x1b[31m\u202e'
SUBJECTS = {
    "harbour": ["sailing boat", "anchor", "lighthouse", "ferry"],
    "kitchen": ["kettle", "oven", "saucepan", "spoon"],
    "street": ["traffic light", "bicycle", "tram", "lamp"],
}
DUPLICATED_PARAGRAPH = (
    "An old ferry leaves the harbour at dawn, and its passengers watch the lighthouse until it is out of sight."
)


def write_page(directory, name, title, *figures):
    """Each figure is (paragraph, image file, caption)."""
    body = "".join(
        f'<p>{escape(paragraph)}</p><figure><img src="{escape(image)}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
        for paragraph, image, caption in figures
    )
    page = f'<html lang="en"><meta charset="utf-8"><title>{escape(title)}</title><article>{body}</article></html>'
    (directory / name).write_text(page, "utf-8")


def write_site(directory):
    directory.mkdir()
    fillers = iter(
        [
            runs.FILLER,
            "although nobody who was there ever cared very much about why or how",
            "which is why so many of us must always be there before all others",
            "but then again there might well have been more than one of those",
        ]
        * 3
    )
    for topic, subjects in SUBJECTS.items():
        for half in (0, 1):
            figures = []
            for subject in subjects[2 * half : 2 * half + 2]:
                image = f"{subject.replace(' ', '-')}.jpg"
                runs.write_image(directory / image, sum(subject.encode()) + len(subject), (240, 180))
                figures.append((f"In the {topic} are two {subject}s, {next(fillers)}.", image, f"The {subject}"))
            write_page(directory, f"{topic}-{half}.html", f"The {topic}", *figures)

    # Duplicates: a downscaled image (copied.html), a paragraph (news-*.html) and an image file (again.html).
    Image.open(directory / "anchor.jpg").resize((160, 120)).save(directory / "copy.jpg", quality=80)
    text = "Every anchor in this harbour was once made by hand, by those who had never been anywhere else."
    write_page(directory, "copied.html", "Harbour copy", (text, "copy.jpg", "An anchor"))
    for index, suffix in enumerate(["", " Indeed."]):
        runs.write_image(directory / f"dawn-{index}.jpg", index)
        figure = (DUPLICATED_PARAGRAPH + suffix, f"dawn-{index}.jpg", "Passengers at dawn")
        write_page(directory, f"news-{index}.html", f"Harbour news {index}", figure)
    text = "One more kettle came to the kitchen later on, and it has been with all of us ever since then."
    write_page(directory, "again.html", "Kitchen again", (text, "kettle.jpg", "The kettle"))

    runs.write_image(directory / '"><b onclick=x>.jpg', 99)
    runs.write_image(directory / "dot.png", 98, (8, 8))
    figure = (
        f"A walrus {INJECTION_TEXT} lay on the ice {runs.FILLER}.",
        '"><b onclick=x>.jpg',
        f"Walrus {INJECTION_TEXT}",
    )
    write_page(directory, "<i>.html", INJECTION_TEXT, figure, ("", "dot.png", ""), ("", "<u>gone.png", ""))
    return directory


def create_finished_run(directory):
    """Write the site to `directory/site`, run it into `directory/out`, and return the `Results`."""
    return runs.run_pipeline(write_site(directory / "site"), directory / "out")
