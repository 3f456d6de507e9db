"""The report's Digest section: the linking paper's fusion of pages into a summary.

Stage 1 groups pages by topic. Stages 2 and 3, segmentation and linking, are done by the run. Stage 4 merges
duplicates across pages, and stage 5 summarizes each topic by its best image-text pairs.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import TypeVar

import numpy as np
from scipy import sparse

from gpulinks.report.markup import truncate_text
from gpulinks.report.sample import Row, Sample
from gpulinks.report.thumbnails import InlineImage, ThumbnailCache
from gpulinks.tagging.salience import UNINFORMATIVE_TERMS
from gpulinks.text.analyzer import Analyzer

Term = TypeVar("Term", str, int)

MAX_PAGES = 150
MAX_TOPICS = 8
PAIRS_PER_TOPIC = 3
_BUDGET_MEGAPIXELS = 16
_MAX_TEXT_LENGTH = 420
# Two paragraphs are near-duplicates if the cosine of their stem sets reaches this.
_DUPLICATE_PARAGRAPH_COSINE = 0.85
# Groups are merged while the mean cosine between their pages is above this.
_MIN_TOPIC_COSINE = 0.06
_MAX_TOPIC_TERMS = 4


@dataclass(frozen=True, slots=True)
class Source:
    name: str
    title: str | None


@dataclass(frozen=True, slots=True)
class Pair:
    row: Row
    thumbnail: InlineImage | None
    text: str
    sources: list[Source]
    """The pair's page, then the other pages that have its image or its paragraph."""


@dataclass(frozen=True, slots=True)
class Topic:
    terms: list[str]
    page_count: int
    pairs: list[Pair]


@dataclass(frozen=True, slots=True)
class DocumentGroup:
    terms: list[str]
    """The group's discriminative terms, by descending weight."""
    similarities: dict[int, float]
    """Document index -> cosine with the group's centroid."""


def build_digest(sample: Sample, thumbnails: ThumbnailCache, analyzer: Analyzer) -> list[Topic]:
    rows_by_document: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in sample.rows:
        if _get_pair_text(row):
            rows_by_document[row.document_key].append(row)
    if not rows_by_document:
        return []
    documents = list(rows_by_document.values())
    selected_indexes = np.unique(np.linspace(0, len(documents) - 1, MAX_PAGES).round()).astype(int)
    documents = [documents[index] for index in selected_indexes]
    groups = group_by_topic([_extract_page_terms(rows, sample, analyzer) for rows in documents])
    ranked_rows = [_rank_rows(documents, group.similarities) for group in groups]
    paragraph_ids = _assign_paragraph_ids([row for rows in documents for row in rows], sample, analyzer)

    # Resized duplicates are detectable only from loaded thumbnails, so the selection is repeated after loading.
    for _ in range(2):
        merged = _merge_duplicates(ranked_rows, paragraph_ids, thumbnails.find_near_duplicates())
        topics = [(group, pairs[:PAIRS_PER_TOPIC]) for group, pairs in zip(groups, merged, strict=True) if pairs]
        topics = topics[:MAX_TOPICS]
        by_rank = [rows[0] for rank in range(PAIRS_PER_TOPIC) for _, pairs in topics for rows in pairs[rank : rank + 1]]
        loaded_rows = set(thumbnails.load_rows(by_rank, _BUDGET_MEGAPIXELS / 2))
    return [
        Topic(
            group.terms,
            len(group.similarities),
            [_build_pair(rows, sample, thumbnails) for rows in pairs if rows[0] in loaded_rows],
        )
        for group, pairs in topics
    ]


def group_by_topic(documents: Sequence[Sequence[str]]) -> list[DocumentGroup]:
    """Cluster term lists by average linkage of their TF-IDF vectors. Return the groups by descending size."""
    counts, terms = _count_terms(documents)
    frequencies = np.bincount(counts.indices, minlength=len(terms))
    counts.data = np.log1p(counts.data) * np.log((len(documents) + 1) / frequencies)[counts.indices]
    vectors = _normalize_rows(counts)
    labels = np.ones(len(documents), dtype=int)
    if len(documents) > 1:
        from scipy.cluster.hierarchy import fcluster, linkage

        distances = 1 - (vectors @ vectors.T).toarray()[np.triu_indices(len(documents), 1)].clip(max=1)
        labels = fcluster(linkage(distances, "average"), 1 - _MIN_TOPIC_COSINE, "distance")
    groups = []
    for label in dict.fromkeys(labels.tolist()):
        members = np.flatnonzero(labels == label)
        total = vectors[members].sum(axis=0)
        cosines = vectors[members] @ total / (np.linalg.norm(total) or 1)
        top_columns = np.argsort(-total, kind="stable")[: 4 * _MAX_TOPIC_TERMS]
        top_terms = _select_disjoint_terms([terms[column] for column in top_columns if total[column] > 0])
        groups.append(DocumentGroup(top_terms, dict(zip(members.tolist(), cosines.tolist(), strict=True))))
    return sorted(groups, key=lambda group: -len(group.similarities))


def _count_terms(documents: Sequence[Sequence[Term]]) -> tuple[sparse.csr_array, list[Term]]:
    """Return the count matrix [documents, terms], and the term of each column."""
    flat = list(chain.from_iterable(documents))
    columns = {term: column for column, term in enumerate(dict.fromkeys(flat))}
    rows = np.repeat(np.arange(len(documents)), [len(document) for document in documents])
    coordinates = rows, np.fromiter(map(columns.__getitem__, flat), np.int64)
    return sparse.csr_array((np.ones(len(flat)), coordinates), (len(documents), len(columns))), list(columns)


def _normalize_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    norms = np.sqrt(matrix.power(2).sum(axis=1))
    return sparse.diags_array(1 / np.where(norms > 0, norms, 1)) @ matrix


def _select_disjoint_terms(terms: list[str]) -> list[str]:
    """Return the first terms that share no word, so that "black hole" is not followed by "hole"."""
    selected: list[str] = []
    for term in terms:
        if set(term.split()).isdisjoint(" ".join(selected).split()):
            selected.append(term)
    return selected[:_MAX_TOPIC_TERMS]


def _get_pair_text(row: Row) -> str:
    return truncate_text(row.paragraph if row.page else row.paragraph or row.caption, _MAX_TEXT_LENGTH)


def _extract_page_terms(rows: list[Row], sample: Sample, analyzer: Analyzer) -> list[str]:
    """Return the terms of the page's title (twice), excerpt and captions."""
    page = sample.get_page(rows[0])
    captions = truncate_text("\n".join(row.caption or row.alt or "" for row in rows), _MAX_TEXT_LENGTH)
    texts = [truncate_text(page.title, _MAX_TEXT_LENGTH), page.excerpt, captions]
    title_terms, *other_terms = analyzer.extract_tag_terms(texts, page.language)
    return [term for term in chain(title_terms, title_terms, *other_terms) if term not in UNINFORMATIVE_TERMS]


def _rank_rows(documents: list[list[Row]], similarities: dict[int, float]) -> list[Row]:
    """Sort a group's rows by centroid similarity x `link_score` / rank within the page, which diversifies the pages."""
    scores = {}
    for document_index, similarity in similarities.items():
        rows = sorted(documents[document_index], key=lambda row: -(row.link_score or 0))
        for rank, row in enumerate(rows, start=1):
            scores[row] = similarity * ((row.link_score or 0) if row.page else 1) / rank
    return sorted(scores, key=scores.__getitem__, reverse=True)


def _assign_paragraph_ids(rows: list[Row], sample: Sample, analyzer: Analyzer) -> dict[Row, int]:
    """Return an ID per row. Rows whose texts are near-duplicates get the same ID."""
    stems: list[list[int]] = []
    for language, group in groupby(rows, lambda row: sample.get_page(row).language):
        terms = analyzer.extract_link_terms(list(map(_get_pair_text, group)), language)
        stems += [terms.ids[start:end].tolist() for start, end in pairwise(terms.offsets)]
    vectors = _normalize_rows(_count_terms(stems)[0].sign())
    is_duplicate = (vectors @ vectors.T).toarray() >= _DUPLICATE_PARAGRAPH_COSINE
    np.fill_diagonal(is_duplicate, True)
    return dict(zip(rows, is_duplicate.argmax(axis=1).tolist(), strict=True))


def _merge_duplicates(
    ranked_rows: list[list[Row]], paragraph_ids: dict[Row, int], image_ids: dict[str, str]
) -> list[list[list[Row]]]:
    """Return each topic's pairs. A pair is its row, then the later rows with the same image or paragraph ID."""
    pairs_by_id: dict[str | int, list[Row]] = {}
    topics: list[list[list[Row]]] = []
    for rows in ranked_rows:
        topics.append([])
        for row in rows:
            image_id, paragraph_id = image_ids.get(row.sha256, row.sha256), paragraph_ids[row]
            if existing_pair := pairs_by_id.get(image_id) or pairs_by_id.get(paragraph_id):
                existing_pair.append(row)
            else:
                pairs_by_id[image_id] = pairs_by_id[paragraph_id] = [row]
                topics[-1].append(pairs_by_id[image_id])
    return topics


def _build_pair(rows: list[Row], sample: Sample, thumbnails: ThumbnailCache) -> Pair:
    sources = {row.document_key: Source(row.document_key[1], sample.get_page(row).title) for row in rows}
    return Pair(rows[0], thumbnails.get_inline_image(rows[0]), _get_pair_text(rows[0]), list(sources.values()))
