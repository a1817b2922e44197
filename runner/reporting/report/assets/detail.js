function plainTable({ title, columns, notes }) {
  const line = (tag, textOf) => element("tr", "", ...columns.map((one) => element(tag, one.numeric ? "number" : "", textOf(one))));
  const rows = columns[0].texts.map((_, row) => line("td", (one) => one.texts[row]));
  const grid = element("table", "", element("thead", "", line("th", (one) => one.title)), element("tbody", "", ...rows));
  return element("div", "scroll", element("h3", "", title), grid, ...notes.map((note) => element("p", "caption", note)));
}

const PARTS = {
  breakdown_s: { title: "Predicted time", units: ["s", "ms", 1000] },
  memory_gib: { title: "Predicted memory of the fullest GPU", units: ["GiB", "MiB", 1024] },
};

function partsTable([block, parts]) {
  const { title, units: [large, small, scale] } = PARTS[block];
  const digits = (value) => (value < 99.95 ? value.toPrecision(3) : Math.round(value).toLocaleString("en"));
  const written = (value) => (value < 0.9995 ? `${digits(value * scale)} ${small}` : `${digits(value)} ${large}`);
  const total = Object.values(parts).reduce((sum, value) => sum + value, 0);
  const line = (name, value, bar) => element("tr", "", element("td", "", name), element("td", "number", written(value)), element("td", "share", bar));
  const rows = Object.entries(parts).filter(([, value]) => value > total / 2000).sort((a, b) => b[1] - a[1]).map(([name, value]) => {
    const bar = element("div", "predicted");
    bar.style.width = `${(100 * value) / total}%`;
    return line(report.parts[name] ?? name, value, bar);
  });
  return element("div", "parts", element("h3", "", title), element("table", "", element("tbody", "", ...rows, line("in all", total, ""))));
}

function showDetail(row) {
  const detail = report.details[row];
  find("#detail").hidden = false;
  find("#detail h2").textContent = detail.name;
  find("#detail .badge").textContent = detail.status;
  find("#detail pre").replaceChildren(...(detail.reason.includes("\n") ? [detail.reason] : prose(detail.reason)));
  find("#detail code").textContent = detail.command;
  find("#detail .command").hidden = report.details.length === 1;
  const facts = detail.facts.map(([label, value]) => element("div", "", element("dt", "", label), element("dd", "", value)));
  find("#detail .facts").replaceChildren(...facts);
  find("#detail .tables").replaceChildren(...detail.tables.map(plainTable), ...Object.entries(detail.parts).map(partsTable));
  const saysMore = facts.length || detail.tables.length || detail.reason.includes("\n");
  find("#detail .card").hidden = report.details.length === 1 && !saysMore;
  drawCharts(find("#detail .charts"), detail.charts);
}

