// Each card's text field holds its label, and the buttons fill it in.
const save = document.querySelector("#bar button");
const table = JSON.parse(save.dataset.table);
const cards = [...document.querySelectorAll("figure")];
const fields = cards.map((card) => card.querySelector("input"));
const labels = () => fields.map((field) => field.value.trim());
// If the table has a word for no label, an image may have several.
const names = (text) => (table.nothing ? text.split(";") : [text]).map((name) => name.trim()).filter(Boolean);

function toggled(text, name) {
  const others = names(text).filter((one) => one !== name);
  if (others.length < names(text).length) return others.join("; ");
  const kept = table.nothing && name !== table.nothing ? others.filter((one) => one !== table.nothing) : [];
  return [...kept, name].join("; ");
}

function show() {
  const given = labels();
  cards.forEach((card, index) => {
    card.classList.toggle("done", given[index] !== "");
    for (const button of card.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", names(given[index]).includes(button.value));
    }
  });
  const count = given.filter(Boolean).length;
  document.querySelector("output").textContent = `${count} of ${cards.length} labelled`;
  save.disabled = count === 0;
}

function changed() {
  show();
  localStorage.setItem(table.key, JSON.stringify(labels()));
}

// A spreadsheet must not run a label as a formula.
const cell = (text) => `"${text.replace(/^(?=[=+\-@\uff1d\uff0b\uff0d\uff20])/, "'").replaceAll('"', '""')}"`;

save.onclick = () => {
  const given = labels();
  const lines = table.around.map(([before, after], index) => [before, cell(given[index]), after].join());
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", table.header, ...lines], { type: "text/csv" }));
  link.download = table.name;
  link.click();
};

cards.forEach((card, index) => {
  const field = fields[index];
  field.oninput = changed;
  card.querySelector("img").onclick = () => card.classList.toggle("large");
  for (const button of card.querySelectorAll("button")) {
    button.onclick = () => {
      field.value = toggled(field.value, button.value);
      changed();
    };
  }
});

JSON.parse(localStorage.getItem(table.key) ?? "[]").forEach((label, index) => (fields[index].value = label));
show();
