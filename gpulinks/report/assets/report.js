"use strict";

const getElement = (id) => document.getElementById(id);
const normalizeText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

const cards = [...document.querySelectorAll(".card")].map((node) => ({
  node,
  score: Number(node.dataset.score),
  row: Number(node.dataset.row),
  // Candidate paragraphs are not searchable, because the image is not linked to them.
  text: normalizeText([...node.querySelectorAll("h3, figcaption, .paragraph, .tags li, footer")].map((part) => part.textContent).join(" ")),
}));

const comparators = {
  best: (a, b) => b.score - a.score || a.row - b.row,
  worst: (a, b) => a.score - b.score || a.row - b.row,
  row: (a, b) => a.row - b.row,
};

function filterCards() {
  const words = normalizeText(getElement("words").value).split(/\s+/);
  const minScore = Number(getElement("min-score").value);
  for (const card of cards) card.node.hidden = card.score < minScore || !words.every((word) => card.text.includes(word));
  const visibleCount = cards.filter((card) => !card.node.hidden).length;
  getElement("min-score-value").value = minScore.toFixed(2);
  getElement("visible-count").value = `${visibleCount} of ${cards.length} shown`;
  getElement("no-card").hidden = visibleCount > 0;
}

getElement("words").addEventListener("input", filterCards);
getElement("min-score").addEventListener("input", filterCards);
getElement("order").addEventListener("change", (event) => {
  getElement("cards").append(...cards.sort(comparators[event.target.value]).map((card) => card.node));
});
filterCards();
