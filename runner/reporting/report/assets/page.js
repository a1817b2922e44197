const PAGE_ROWS = 20;

function showWork(picked) {
  document.querySelectorAll("#works tbody tr").forEach((row, index) => row.classList.toggle("picked", index === picked));
  const sections = document.querySelectorAll("section.work");
  sections.forEach((section, index) => (section.hidden = index !== picked));
  drawCharts(sections[picked].querySelector(".charts"), report.sections[picked]);
}

const table = { rows: report.details.map((_, row) => row), page: 0, sort: null, direction: 1, picked: null, said: "" };

const isRanked = (row) => ["ok", "estimated", "traced"].includes(report.details[row].status);

function arrange() {
  let tests = [{ test: () => false }];
  find("#misread").textContent = "";
  try {
    tests = testsOf(find("#filter").value);
  } catch (sentence) {
    find("#misread").textContent = `The filter is not understood. ${sentence}`;
  }
  table.said = tests.map(({ reading }) => (reading ? `, ${reading}` : "")).join("");
  table.rows = report.details.map((_, row) => row).filter((row) => tests.every(({ test }) => test(row)));
  if (table.sort) {
    const { values, numeric, setting } = table.sort;
    const compare = numeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    // Empty cells go last, whichever the direction, and so do the figures of points with no rank.
    const last = (row) => 2 * (values[row] === null) + (numeric && !setting && !isRanked(row));
    table.rows.sort((a, b) => last(a) - last(b) || table.direction * compare(values[a], values[b]));
  }
  if (!table.rows.includes(table.picked)) [table.picked, find("#detail").hidden] = [null, true];
  showPage(0);
}

function showPage(page) {
  table.page = page;
  const first = page * PAGE_ROWS;
  const shown = table.rows.slice(first, first + PAGE_ROWS);
  const lines = shown.map((row) => {
    const line = element("tr", "", ...report.columns.map((one) => element("td", one.numeric ? "number" : "", one.texts[row])));
    line.classList.toggle("picked", row === table.picked);
    line.classList.toggle("unranked", !isRanked(row));
    onPick(line, () => {
      showDetail((table.picked = row));
      lines.forEach((other) => other.classList.toggle("picked", other === line));
      find("#detail").scrollIntoView({ block: "nearest" });
    });
    return line;
  });
  find("#points tbody").replaceChildren(...lines);
  const [from, to, all] = [first + 1, first + shown.length, table.rows.length].map((count) => count.toLocaleString("en"));
  const none = find("#misread").textContent ? "" : "No point matches";
  find("#shown").textContent = (shown.length ? `${from} to ${to} of ${all}` : none) + table.said;
  find("#previous").disabled = page === 0;
  find("#next").disabled = first + PAGE_ROWS >= table.rows.length;
}

function headingOf(column) {
  const cell = element("th", column.numeric ? "number" : "", element("button", "", column.title));
  cell.onclick = () => {
    table.direction = table.sort === column ? -table.direction : column.descending ? -1 : 1;
    table.sort = column;
    find("th[aria-sort]")?.removeAttribute("aria-sort");
    cell.setAttribute("aria-sort", table.direction > 0 ? "ascending" : "descending");
    arrange();
  };
  return cell;
}

document.querySelectorAll(".command").forEach((command) => {
  const [code, button] = ["code", "button"].map((tag) => command.querySelector(tag));
  button.onclick = async () => {
    getSelection().selectAllChildren(code);
    // A page that is served over plain HTTP has no clipboard.
    const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
    button.textContent = copied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
});
document.querySelectorAll("#works tbody tr").forEach((row, index) => onPick(row, () => showWork(index)));
find("#points thead").append(element("tr", "", ...report.columns.map(headingOf)));
find("#filter").oninput = arrange;
find("#previous").onclick = () => showPage(table.page - 1);
find("#next").onclick = () => showPage(table.page + 1);
showWork(0);
drawCharts(find("#across"), report.charts);
// The first row's timeline is at the top already.
if (report.details.length && !report.details[0].charts.some((chart) => chart.title.startsWith("Timeline"))) showDetail((table.picked = 0));
showPage(0);
