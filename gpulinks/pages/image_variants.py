"""Merge the elements that display one image: lazy images, fallbacks, previews, responsive variants and thumbnails."""

import re
from collections import Counter

from gpulinks.pages.hints import DECORATIVE, HIDDEN, PREVIEW
from gpulinks.pages.image_elements import ImageElement
from gpulinks.pages.image_urls import is_blank_data_url, is_placeholder
from gpulinks.pages.outline import BlockElement
from gpulinks.pages.page import PageImage
from gpulinks.pages.styles import StyleSheets, has_alternate_class_name, has_hiding_utility_class

_MAX_ELEMENTS_PER_IMAGE = 4
"""For example a sizer, a blurred preview, the lazy image and its `<noscript>` fallback."""
_MAX_FALLBACK_URLS = 64
_MAX_CLASS_LENGTH = 500
_MAX_NAMED_URL_LENGTH = 4_096
_UNAMBIGUOUS_PLACEHOLDER = re.compile(r"placeholder|lqip|spacer|lazy|lowres|1x1|1px|[?&]w(?:idth)?=\d\d?(?!\d)")
_CONTROL_ICON = re.compile(
    r"(?<![a-z])(?:icons?|zoom|magnif[a-z]*|enlarge|download|arrow|button|btn|prev|next)(?![a-z])"
)


def merge_image_variants(elements: list[ImageElement], styles: StyleSheets) -> list[ImageElement]:
    merged_elements: list[ImageElement] = []
    for element in elements:
        while merged_elements and (merged := _merge_pair(merged_elements[-1], element, styles)):
            merged_elements.pop()
            element = merged
        merged_elements.append(element)
    merged_elements = [element for element in merged_elements if element.urls]
    # A fallback URL that different images share is the site's placeholder, regardless of its name.
    pairs = {(url, element.urls[0]) for element in merged_elements for url in element.fallback_urls}
    use_counts = Counter(url for url, _ in pairs)
    for element in merged_elements:
        if element.fallback_urls or len(element.urls) > 1:
            unshared_urls = [url for url in element.fallback_urls if use_counts[url] == 1]
            element.urls = list(dict.fromkeys(element.urls + unshared_urls))
    return _merge_linked_files(merged_elements)


def _merge_linked_files(elements: list[ImageElement]) -> list[ImageElement]:
    """Make the file that a thumbnail links to its last candidate, or drop the thumbnail if the page shows that file."""
    thumbnails = [
        element
        for element in elements
        if element.linked_image_url
        and element.linked_image_url not in element.urls
        and not element.hints & DECORATIVE
        and not _CONTROL_ICON.search(_get_file_name(element).lower())
    ]
    if not thumbnails:
        return elements
    displayed_urls = {url for element in set(elements).difference(thumbnails) for url in element.urls}
    pairs = {(element.linked_image_url, element.urls[0]) for element in thumbnails}
    use_counts = Counter(url for pair in pairs for url in pair)
    redundant = set()
    for element in thumbnails:
        url = element.linked_image_url
        if url and use_counts[url] == use_counts[element.urls[0]] == 1:
            if url in displayed_urls:
                redundant.add(element)
            else:
                element.urls.append(url)
    return [element for element in elements if element not in redundant]


def deduplicate_images(images: list[PageImage]) -> list[PageImage]:
    """Keep only the most informative occurrence of each image."""
    kept_ids: set[int] = set()
    seen_urls: set[str] = set()
    for image in sorted(images, key=_get_occurrence_sort_key):
        if seen_urls.isdisjoint(image.addresses):
            kept_ids.add(id(image))
            seen_urls.update(image.addresses)
    return [image for image in images if id(image) in kept_ids]


def _get_occurrence_sort_key(image: PageImage) -> tuple[bool, ...]:
    return not image.in_main_text, image.decorative, image.caption is None, len(image.addresses) == 1


def _merge_pair(first: ImageElement, second: ImageElement, styles: StyleSheets) -> ImageElement | None:
    """Return the merged element if two adjacent elements display the same image, else None."""
    if first.image_node.runs_before != second.image_node.runs_before or not (
        wrapper := _find_common_wrapper(first, second)
    ):
        return None
    if _is_placeholder_for(first, second, wrapper):
        kept, other = second, first
    elif _is_placeholder_for(second, first, wrapper):
        kept, other = first, second
    elif _are_variants(first, second, wrapper):
        kept, other = sorted((first, second), key=_get_variant_sort_key)
        kept.fallback_urls = (other.urls + kept.fallback_urls + other.fallback_urls)[:_MAX_FALLBACK_URLS]
    elif ordered := _order_responsive_variants(first, second, wrapper, styles):
        kept, other = ordered
        kept.fallback_urls = [*kept.fallback_urls, *other.urls][:_MAX_FALLBACK_URLS]
    else:
        return None
    kept.alt, kept.title = kept.alt or other.alt, kept.title or other.title
    kept.has_fallback_variant = (
        first.has_fallback_variant or second.has_fallback_variant or (first.is_fallback != second.is_fallback)
    )
    kept.is_lazy = first.is_lazy or second.is_lazy or not other.urls
    return kept


def _get_variant_sort_key(element: ImageElement) -> tuple[bool, bool, bool]:
    """Prefer an element with several sizes, then a `<noscript>` fallback, whose URL is never a preview."""
    return len(element.urls) == 1, not element.is_fallback, bool(element.hints & HIDDEN)


def _find_common_wrapper(first: ImageElement, second: ImageElement) -> BlockElement | None:
    """Return the block that contains both elements, or None if it has too many other images to be their wrapper."""
    block: BlockElement | None = first.image_node.block
    for _ in range(_MAX_ELEMENTS_PER_IMAGE):
        if block is None:
            break
        if block.first_image <= second.index < block.end_image:
            return (
                block
                if block in (first.image_node.block, second.image_node.block)
                or block.image_count <= _MAX_ELEMENTS_PER_IMAGE
                else None
            )
        block = block.parent
    return None


def _is_placeholder_for(element: ImageElement, real: ImageElement, wrapper: BlockElement) -> bool:
    if not element.urls:
        return True
    if not real.urls or _have_conflicting_alt(element, real) or element.is_fallback or len(element.urls) > 1:
        return False
    if element.is_background:
        return (
            not real.is_background and wrapper.node.mem_id == element.image_node.node.mem_id and not wrapper.run_count
        )
    if is_blank_data_url(element.urls[0]):
        return real.is_lazy or real.is_fallback or wrapper.image_count <= _MAX_ELEMENTS_PER_IMAGE
    if element.is_lazy and element.fallback_urls:
        return False
    has_placeholder_name = is_placeholder(element.urls[0]) and not is_placeholder(real.urls[0])
    if real.is_fallback and not real.has_fallback_variant:
        return has_placeholder_name
    has_preview_hint = bool(element.hints & ~real.hints & PREVIEW)
    if has_preview_hint:
        return has_placeholder_name or wrapper.image_count <= _MAX_ELEMENTS_PER_IMAGE
    # A visible image may be named `preview.png` or `blur.png`, so such a name alone is not sufficient.
    return bool(
        has_placeholder_name
        and element.alt
        and (
            (real.is_lazy and not element.is_lazy)
            or _UNAMBIGUOUS_PLACEHOLDER.search(element.urls[0].rpartition("/")[2])
        )
    )


def _order_responsive_variants(
    first: ImageElement, second: ImageElement, wrapper: BlockElement, styles: StyleSheets
) -> tuple[ImageElement, ImageElement] | None:
    """If a class hides one of two equally described elements on a wide, light screen, return (visible, hidden)."""
    if first.alt != second.alt:
        return None
    first_classes, second_classes = _get_classes(first, wrapper), _get_classes(second, wrapper)
    if first_classes == second_classes:
        return None
    checks = [has_hiding_utility_class, styles.hides_classes, has_alternate_class_name]
    for is_hidden in checks if first.alt else checks[:1]:
        is_first_hidden, is_second_hidden = is_hidden(first_classes), is_hidden(second_classes)
        if is_first_hidden != is_second_hidden:
            return (second, first) if is_first_hidden else (first, second)
    return None


def _get_classes(element: ImageElement, wrapper: BlockElement) -> str:
    """Return the classes of the element and of its ancestors inside `wrapper`."""
    classes, block = element.classes, element.image_node.block
    for _ in range(_MAX_ELEMENTS_PER_IMAGE):
        if block is wrapper or block.parent is None or block.image_count > _MAX_ELEMENTS_PER_IMAGE:
            break
        classes += " " + (block.node.attrs.get("class") or "")
        block = block.parent
    return classes[:_MAX_CLASS_LENGTH]


def _are_variants(first: ImageElement, second: ImageElement, wrapper: BlockElement) -> bool:
    """Return whether one element is the other's `<noscript>` fallback or its variant for another theme or screen."""
    if first.has_fallback_variant or _have_conflicting_alt(first, second) or (first.hints ^ second.hints) & DECORATIVE:
        return False
    has_same_alt = first.alt is not None and first.alt == second.alt
    if first.is_fallback == second.is_fallback:
        return has_same_alt and wrapper.image_count == 2 and bool((first.hints ^ second.hints) & HIDDEN)
    if _get_file_name(first) == _get_file_name(second) or not set(first.urls).isdisjoint(second.urls):
        return True
    return (has_same_alt or first.is_lazy or second.is_lazy) and (second.is_fallback or wrapper.image_count == 2)


def _have_conflicting_alt(first: ImageElement, second: ImageElement) -> bool:
    return bool(first.alt and second.alt and first.alt != second.alt)


def _get_file_name(element: ImageElement) -> str:
    return element.urls[0][:_MAX_NAMED_URL_LENGTH].partition("?")[0].rpartition("/")[2]
