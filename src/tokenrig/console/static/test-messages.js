// The list of messages on a test's form.
"use strict";

/** Gives a function that reads them. `upload(files, took)` calls `took` with each stored image. */
function messageEditor(upload, changed) {
  const list = document.getElementById("messages");
  const adder = document.getElementById("add-message");

  function update() {
    [...list.children].forEach((row, index) => {
      row.ariaLabel = `Message ${index + 1}`;
      row.querySelector("[data-does=attach]").hidden = row.querySelector("select").value !== "user";
    });
  }

  function addImage(row, id) {
    const holder = rig.make("span", "");
    const remover = Object.assign(rig.make("button", "button small", "×"), { type: "button" });
    remover.ariaLabel = "Remove this image";
    remover.onclick = () => {
      holder.remove();
      row.querySelector("textarea").focus();
      changed();
    };
    holder.dataset.upload = id;
    holder.append(Object.assign(new Image(), { src: `/api/uploads/${id}/content`, alt: "An image" }), remover);
    row.querySelector(".pictures").append(holder);
  }

  function add({ role, text = "", images = [] }) {
    const row = document.getElementById("message").content.firstElementChild.cloneNode(true);
    const picker = row.querySelector("[type=file]");
    Object.assign(row.querySelector("select"), { value: role, onchange: update });
    row.querySelector("textarea").value = text;
    row.querySelector("[data-does=attach]").onclick = () => picker.click();
    row.querySelector("[data-does=remove]").onclick = () => {
      row.remove();
      adder.focus();
      update();
      changed();
    };
    picker.onchange = () => {
      upload([...picker.files], (image) => addImage(row, image.id));
      picker.value = "";
    };
    for (const image of images) addImage(row, image.upload);
    list.append(row);
    update();
    return row;
  }

  const read = () =>
    [...list.children].map((row) => ({
      role: row.querySelector("select").value,
      text: row.querySelector("textarea").value,
      images: [...row.querySelectorAll("[data-upload]")].map(({ dataset }) => ({ upload: dataset.upload })),
    }));

  const saved = JSON.parse(list.dataset.messages);
  (saved.length ? saved : [{ role: "user" }]).forEach(add);
  adder.onclick = () => {
    add({ role: read().at(-1)?.role === "user" ? "assistant" : "user" }).querySelector("textarea").focus();
    changed();
  };
  return read;
}
