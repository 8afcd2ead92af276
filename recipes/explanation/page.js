"use strict";

const architecture = document.body.dataset.architecture;
const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;

function describeWord({ fraction, knowledge, probability, attention }, inputWords) {
  const origins = {
    seq2seq: "generated",
    "ms-pointer": `${formatPercent(fraction - knowledge)} from the source, ${formatPercent(knowledge)} from the knowledge`,
  };
  const origin = origins[architecture] ?? `${formatPercent(fraction)} copied, ${formatPercent(1 - fraction)} generated`;
  const description = `${origin} · probability ${Number(probability).toPrecision(2)}`;
  const [position, weight] = JSON.parse(attention)[0] ?? [];
  if (!weight) return description;
  // U+2068 and U+2069 isolate the text direction of the quoted word.
  return `${description} · most attention on “\u2068${inputWords[position].textContent}\u2069” (${formatPercent(weight)})`;
}

function scrollToWord(word) {
  const box = word.parentElement;
  if (word.offsetTop < box.scrollTop || word.offsetTop + word.offsetHeight > box.scrollTop + box.clientHeight) {
    box.scrollTop = word.offsetTop - box.clientHeight / 2;
  }
}

for (const article of document.querySelectorAll("article")) {
  const inputWords = article.querySelectorAll(".input span"); // by position: the source, then any knowledge
  const [name, detail] = article.querySelector(".readout").children;
  const asSummaryWord = (element) => (article.contains(element) && element.matches(".summary span") ? element : null);
  let selected = null;
  let highlighted = [];

  function selectWord(word) {
    name.textContent = word?.textContent ?? "";
    detail.textContent = word ? describeWord(word.dataset, inputWords) : "";
    if (word === selected) return;
    for (const element of highlighted) element.classList.remove("selected", "attended", "copied");
    selected = word;
    highlighted = word ? [word] : [];
    if (!word) return;
    word.classList.add("selected");
    const [attended, copied] = [word.dataset.attention, word.dataset.copied].map((pairs) => JSON.parse(pairs));
    for (const [className, pairs] of [["attended", attended], ["copied", copied]]) {
      for (const [position, weight] of pairs) {
        inputWords[position].classList.add(className);
        inputWords[position].style.setProperty("--opacity", Math.sqrt(weight)); // keeps small weights visible
        highlighted.push(inputWords[position]);
      }
    }
    const [topPair] = word.dataset.fraction >= 0.5 ? copied : attended;
    if (topPair) scrollToWord(inputWords[topPair[0]]);
  }

  article.addEventListener("pointerover", ({ target }) => {
    selectWord(asSummaryWord(target) ?? asSummaryWord(document.activeElement));
    if (!target.matches(".input span")) return;
    name.textContent = target.textContent;
    detail.textContent = `coverage ${Number(target.style.getPropertyValue("--coverage")).toFixed(2)}`;
  });
  article.addEventListener("pointerleave", ({ pointerType }) => {
    if (pointerType !== "touch") selectWord(asSummaryWord(document.activeElement)); // every tap ends with this event
  });
  article.addEventListener("focusin", ({ target }) => asSummaryWord(target) && selectWord(target));
  article.addEventListener("focusout", ({ relatedTarget }) => article.contains(relatedTarget) || selectWord(null));
}
