// A form with data-done="ID" is emptied when it succeeds, and that element is shown.
"use strict";

for (const form of document.querySelectorAll("form[data-done]")) {
  const note = document.getElementById(form.dataset.done);
  form.addEventListener("submit", () => (note.hidden = true));
  form.addEventListener("answered", () => {
    form.reset();
    note.hidden = false;
  });
}
