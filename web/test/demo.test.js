// Uses the built demo as people do. Screenshots go to build/screenshots/.

import assert from 'node:assert/strict';
import { readFile } from 'node:fs/promises';
import { after, before, describe, test } from 'node:test';
import { Tensor, TrainingSession } from 'onnxgrad-web';
import { InferenceSession } from 'onnxruntime-web';
import { PbfReader } from 'pbf';
import { launch, launchFirefox } from '../tools/browser.js';
import { arrive, BUILD, FIREFOX_DOWNLOADS } from './demo-user.js';

const PHONE = { viewport: { width: 390, height: 844 }, hasTouch: true, isMobile: true };
const DESKTOP = { viewport: { width: 1280, height: 720 } };
const PAST_A_DOUBLE_TAP_MS = 400;
const FORMER_KEY = 'onnxgrad-demo-1';
const TRAINED = 'Trained. Draw';
const FAILED = 'could not be loaded';
const ring = Array.from({ length: 11 }, (_, i) => [Math.cos, Math.sin].map((f) => f(i * 0.628)));
// biome-ignore format: one symbol a line
const SYMBOLS = Object.entries({
  '<img src=x onerror=alert(1)>': [ring],
  Cross: [[[-1, -1], [1, 1]], [[1, -1], [-1, 1]]],
  Tent: [[[-1, 1], [0, -1], [1, 1], [-1, 1]]],
});

const [, [, CROSS]] = SYMBOLS;

/** Prefers the classes without examples, and then the third. */
async function biasedCheckpoint() {
  const read = (name) => readFile(`${BUILD}/demo/artifacts/${name}`);
  const session = await TrainingSession.create({ read });
  const head = (await session.getContiguousParameters()).data.fill(0);
  head.set([0, 9, 3, 9, 9, 9], head.length - 6);
  await session.loadParametersBuffer(new Uint8Array(head.buffer));
  return [...(await session.saveCheckpoint().finally(() => session.release()))];
}
const CHECKPOINT = await biasedCheckpoint();

/** Work as version 0.2 stored it. */
function formerWork(changes) {
  // biome-ignore format: a stroke
  const lines = (...tops) => tops.map((top) => [[[0.1, top], [0.9, 0.9]]]);
  const symbols = Array.from({ length: 6 }, () => ({ name: '', examples: [] }));
  symbols[0] = { name: 'Ash', examples: lines(0.1, 0.2, 0.3) };
  symbols[1].name = 'Unused';
  symbols[2] = { name: 'Oak', examples: lines(0.5, 0.6) };
  // biome-ignore format: a curve
  const work = { symbols, shown: 3, curve: [[1, 0], [0, 1]], checkpoint: CHECKPOINT };
  return { [FORMER_KEY]: JSON.stringify({ ...work, ...changes }) };
}
const rowsWith = (ash = 3, oak = 2) => Object.entries({ Ash: ash, Unused: 0, Oak: oak });

/** The `metadata_props` of a ModelProto. */
function metadataOf(model) {
  const readEntry = (field, entry, reader) => {
    entry[field - 1] = reader.readString();
  };
  const entries = new PbfReader(model).readFields((field, found, reader) => {
    if (field === 14) found.push(reader.readMessage(readEntry, []));
  }, []);
  return Object.fromEntries(entries);
}

async function learns(user, device, title) {
  const tab = await user.openTab();
  const { page, button, press } = tab;
  const recognises = async (hand) => {
    await tab.sees(TRAINED);
    for (const [name, strokes] of SYMBOLS) {
      if (await button('Clear').isEnabled()) await press('Clear');
      await tab.draw(strokes, hand);
      await tab.guesses(name);
    }
  };
  await tab.screenshot(`${title}-empty`);
  assert.ok(await button('Train').isDisabled());
  await press('Another symbol');
  for (const [row, [name, strokes]] of SYMBOLS.entries()) {
    await tab.name(row).fill(name);
    for (const hand of [0, 1, 2]) {
      await tab.draw(strokes, hand);
      await press('Add', row);
    }
  }
  await press('Train');
  await recognises(3);
  assert.ok(Number(await page.textContent('#loss output')) < 0.3);
  assert.ok(Number.parseInt(await page.textContent('#accuracy output'), 10) > 85);
  await tab.screenshot(`${title}-trained`);
  const [pad, clear] = [
    await page.locator('#pad').boundingBox(),
    await button('Clear').boundingBox(),
  ];
  assert.ok(clear.y >= pad.y + pad.height);

  await page.reload();
  await tab.guesses('Tent'); // What was on the pad is still there.
  await recognises(4);
  await tab.lists(SYMBOLS.map(([name]) => [name, 3]));
  assert.equal(await page.locator('img').count(), 0);
  const width = await page.evaluate(() => document.documentElement.scrollWidth);
  assert.ok(width <= device.viewport.width);

  await press('Remove this example');
  await tab.sees('Train again');
  await press('Start over');
  await page.reload();
  await tab.sees('at least two symbols');
  await press('Undo removal');
  await press('Undo removal');
  await recognises(3);
}

const STORIES = {
  async 'tabs keep and show what the others add'({ openTab }) {
    const early = await openTab();
    const late = await openTab(formerWork());
    await early.page.bringToFront();
    await early.lists(rowsWith());
    await early.draw(CROSS);
    await early.guesses('Oak');
    await early.press('Add');

    // Even a tab that has heard of nothing overwrites nothing.
    await late.page.bringToFront();
    await late.page.evaluate(() => (window.onstorage = null));
    await early.page.bringToFront();
    await early.draw(CROSS);
    await early.press('Add', 2);
    await early.press('Train');
    await early.sees(TRAINED);
    await late.page.bringToFront();
    await late.name(1).fill('Elm');
    await late.page.reload();
    for (const tab of [late, early]) {
      await tab.page.bringToFront();
      await tab.lists(Object.entries({ Ash: 4, Elm: 0, Oak: 3 }));
      await tab.sees(TRAINED);
    }

    // Nor does a tab that still runs version 0.2.
    await late.page.evaluate((items) => void Object.assign(localStorage, items), formerWork());
    await early.page.reload();
    await early.lists(Object.entries({ Ash: 4, Elm: 0, Oak: 3 }));
    await early.sees(TRAINED);
  },

  async 'a double click removes one thing, which is not guessed until it is undone'({ openTab }) {
    const tab = await openTab(formerWork());
    await tab.draw(CROSS);
    await tab.sees('Oak · 95%');
    await tab.button('Remove this example').first().dblclick();
    await tab.lists(rowsWith(2));
    await tab.page.waitForTimeout(PAST_A_DOUBLE_TAP_MS);
    await tab.press('Remove this symbol', 2);
    await tab.sees('Ash · 100%');
    await tab.page.reload();
    await tab.press('Undo removal');
    await tab.guesses('Oak');
    await tab.button('Remove this symbol').first().dblclick();
    await tab.lists(rowsWith().slice(1));
    await tab.press('Undo removal');
    await tab.press('Undo removal');
    await tab.lists(rowsWith());
    await tab.sees(TRAINED);
  },

  async 'the download is the tuned model, with names, and never guesses a class without one'({
    openTab,
  }) {
    const tab = await openTab(formerWork());
    const name = '"Eiche" <b>🌳';
    await tab.name(2).fill(name);
    const model = await tab.download();
    assert.deepEqual(JSON.parse(metadataOf(model).labels), ['Ash', null, name, null, null, null]);
    const session = await InferenceSession.create(model);
    const pixels = new Tensor(new Float32Array(32 * 32), [1, 1, 32, 32]);
    const { logits } = await session.run({ pixels });
    assert.deepEqual([...logits.data], [0, -1e4, 3, -1e4, -1e4, -1e4]);
  },

  async 'a failed load costs nothing, and its message goes with it'({ openTab, network }) {
    network.fails = /worker-/;
    const tab = await openTab(formerWork());
    await tab.sees(FAILED);
    await tab.screenshot('failed');
    await tab.name(0).fill('Ash');
    await tab.page.reload();
    for (const file of [/\.wasm/, /training_from_features/, undefined]) {
      await tab.sees(FAILED);
      network.fails = file;
      await tab.press('Try again');
    }
    await tab.sees(TRAINED);
    assert.equal(await tab.page.textContent('#problem'), '');
    await tab.draw(CROSS);
    await tab.sees('Oak · 95%');
  },

  async 'a stalled load leaves the page free, and can be tried again'({ openTab, network }) {
    network.stalls = /manifest/;
    const tab = await openTab(formerWork({ checkpoint: undefined }));
    await tab.press('Train');
    await tab.sees('taking long');
    await tab.draw(CROSS);
    await tab.press('Add');
    assert.ok(await tab.button('Start over').isEnabled());
    network.stalls = undefined;
    await tab.press('Try again');
    await tab.sees(TRAINED);
    await tab.lists(rowsWith(4));
    assert.equal(await tab.page.textContent('#problem'), '');
  },

  async 'a damaged model leaves the examples'({ openTab }) {
    const tab = await openTab(formerWork({ checkpoint: [1, 2, 3] }));
    await tab.sees('does not fit');
    await tab.lists(rowsWith());
    assert.ok(await tab.button('Train').isEnabled());
  },

  async 'work waits in memory while the storage is full'({ openTab }) {
    const tab = await openTab(formerWork({ checkpoint: undefined }));
    await tab.page.evaluate(() => {
      localStorage.filler = '';
      for (let size = 2 ** 23; size >= 1; size /= 2) {
        try {
          localStorage.filler += 'x'.repeat(size);
        } catch {} // A smaller piece may fit.
      }
    });
    await tab.draw(CROSS);
    await tab.press('Add');
    await tab.sees('not saving');
    await tab.page.evaluate(() => localStorage.removeItem('filler'));
    await tab.name(0).fill('Ash');
    assert.equal(await tab.page.textContent('#unsaved'), '');
    await tab.page.reload();
    await tab.lists(rowsWith(4));
  },
};

describe('the demo', { concurrency: true }, () => {
  // Touch is sent through Chromium's own protocol.
  for (const [name, start, devices] of [
    ['chromium', launch, { phone: PHONE, desktop: DESKTOP }],
    ['firefox', () => launchFirefox(FIREFOX_DOWNLOADS), { desktop: DESKTOP }],
  ]) {
    describe(`in ${name}`, { concurrency: 1 }, () => {
      let browser;
      before(async () => {
        browser = await start();
      });
      after(() => browser.close());
      for (const [kind, device] of Object.entries(devices)) {
        test(`it learns from what is drawn on a ${kind}`, async (t) =>
          learns(await arrive(t, browser, device), device, `${name}-${kind}`));
      }
      for (const [title, story] of Object.entries(STORIES)) {
        test(title, async (t) => story(await arrive(t, browser, DESKTOP)));
      }
    });
  }
});
