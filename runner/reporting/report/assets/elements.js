"use strict";
// Data reaches the page through textContent alone, so that no name is ever read as markup.
const report = JSON.parse(document.getElementById("data").textContent);
const find = (selector) => document.querySelector(selector);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function onPick(row, pick) {
  row.tabIndex = 0;
  row.onclick = pick;
  row.onkeydown = (event) => event.key === "Enter" && pick();
}

// What a sentence has between backticks is code.
function prose(text) {
  return text.split("`").map((part, place) => (place % 2 ? element("code", "", part) : part));
}

