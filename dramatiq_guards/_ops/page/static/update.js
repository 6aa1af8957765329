// Makes the page match a newer copy of itself. Elements that stay are changed in place, so that what was
// typed, focused or selected stays too.

// A row is only ever reused for the same key or message, so a focused button never changes its target.
const identity = (node) => `${node.nodeName} ${node.dataset?.id ?? ""}`;

function updateNode(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  updateChildren(shown, fresh);
}

function updateChildren(shown, fresh) {
  const unused = Map.groupBy(shown.childNodes, identity);
  const children = [...fresh.childNodes].map((child) => {
    const kept = unused.get(identity(child))?.shift();
    if (kept) updateNode(kept, child);
    return kept ?? child;
  });
  for (const child of [...unused.values()].flat()) child.remove();
  children.forEach((child, index) => {
    if (shown.childNodes[index] !== child) shown.insertBefore(child, shown.childNodes[index] ?? null);
  });
}

export function update(shown, fresh) {
  const focused = document.activeElement;
  updateChildren(shown, fresh);
  // An element loses the focus when its row moves. If it has gone, the focus must not land on another button.
  if (focused !== document.activeElement) (focused?.isConnected ? focused : shown).focus({ preventScroll: true });
}
