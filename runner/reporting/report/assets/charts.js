const PHONE = matchMedia("(max-width: 600px)");
const [LETTER_PX, LINE_PX] = [6.2, 14];

// Names beside the bars would leave a phone no room for the bars, so each goes above its own.
function namesAbove({ data, layout }, width) {
  const { ticktext, tickvals } = layout.yaxis;
  const fits = new RegExp(`\\S.{0,${Math.floor((width - 24) / LETTER_PX)}}(?= |$)|\\S+`, "g");
  const names = ticktext.map((name) => name.replaceAll("<br>", " ").match(fits) ?? [""]);
  const rowPx = Math.max(...names.map((lines) => lines.length)) * LINE_PX + 30;
  const half = 9 / rowPx;
  layout.annotations = names.map((lines, row) => ({
    ...{ xref: "paper", x: 0, xanchor: "left", y: tickvals[row] - half, yanchor: "bottom" },
    ...{ text: lines.join("<br>"), align: "left", showarrow: false, font: { size: 11 }, borderpad: 0 },
  }));
  for (const trace of data) {
    if (trace.type === "bar") trace.width = 2 * half;
    if (trace.mode === "markers") trace.y = trace.y.map((y) => Math.round(y) + half);
  }
  if (data.some((trace) => trace.textposition === "outside")) layout.xaxis.range[1] *= 1.15;
  Object.assign(layout.yaxis, { showticklabels: false, range: [names.length - 0.6, half - 1] });
  layout.height = 60 + names.length * rowPx;
}

function fitted(figure, width) {
  const { data, layout } = (figure = structuredClone(figure));
  if (PHONE.matches || matchMedia("(pointer: coarse)").matches) {
    // A swipe scrolls the page.
    layout.dragmode = false;
    for (const axis of [layout.xaxis, layout.yaxis]) axis.fixedrange = true;
  }
  if (!PHONE.matches) return figure;
  if (data[0].orientation === "h" && layout.yaxis.ticktext?.some((name) => name.length > 12)) namesAbove(figure, width);
  if (data.some((trace) => trace.mode === "text")) layout.xaxis.range[1] *= 1.4; // room for the bars' values
  for (const trace of data) trace.mode &&= trace.mode.replace("markers+text", "markers");
  const named = layout.showlegend === false ? [] : data.filter((trace) => trace.name && trace.showlegend !== false);
  const entryPx = Math.max(0, ...named.map((trace) => trace.name.length * LETTER_PX + 50));
  layout.height += 20 * Math.ceil(named.length / Math.max(Math.floor(width / entryPx), 1));
  layout.xaxis.nticks = 5;
  if (layout.xaxis.dtick === "D2") layout.xaxis.tickangle = -90;
  return figure;
}

function drawCharts(holder, charts) {
  holder.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
  holder.replaceChildren();
  holder.drawn = charts;
  const plots = charts.map((chart) => {
    const badges = chart.kinds.map((kind) => element("span", `badge ${kind.key}`, kind.words));
    const head = element("div", "head", element("h2", "", chart.title), ...badges);
    const [caption, plot] = [element("p", "caption", ...prose(chart.caption)), element("div", "plot")];
    plot.setAttribute("role", "img");
    plot.setAttribute("aria-label", `${chart.title}. ${chart.caption}`);
    holder.append(element("figure", chart.wide ? "card wide" : "card", head, caption, plot));
    return plot;
  });
  // Only once all cards are in place is the width of each known.
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["resetScale2d", "toImage"]] };
  charts.forEach(({ figure }, index) => {
    const { data, layout } = fitted(figure, plots[index].clientWidth);
    plots[index].style.height = `${layout.height}px`;
    Plotly.newPlot(plots[index], data, { ...layout, template: report.template }, PHONE.matches ? { ...config, displayModeBar: false } : config);
  });
}

PHONE.onchange = () => document.querySelectorAll(".charts").forEach((holder) => drawCharts(holder, holder.drawn ?? []));

