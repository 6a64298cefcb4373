// Uses the built demo as people do. Screenshots go to build/screenshots/.

import assert from 'node:assert/strict';
import { readFile } from 'node:fs/promises';
import { test } from 'node:test';
import { TrainingSession } from 'onnxgrad-web';
import { launch, serve } from '../tools/browser.js';

const BUILD = `${import.meta.dirname}/../build`;
const DEVICES = {
  phone: { viewport: { width: 390, height: 844 }, hasTouch: true, isMobile: true },
  desktop: { viewport: { width: 1280, height: 720 } },
};
const ring = Array.from({ length: 11 }, (_, i) => [Math.cos, Math.sin].map((f) => f(i * 0.628)));
// biome-ignore format: one symbol a line
const SYMBOLS = Object.entries({
  '<img src=x onerror=alert(1)>': [ring],
  Cross: [[[-1, -1], [1, 1]], [[1, -1], [-1, 1]]],
  Tent: [[[-1, 1], [0, -1], [1, 1], [-1, 1]]],
});

/** Each `hand` draws at another size and place, with other wobbles. */
async function draw(page, strokes, hand, touch) {
  await page.locator('#pad').scrollIntoViewIfNeeded();
  const box = await page.locator('#pad').boundingBox();
  for (const stroke of strokes) {
    const [first, ...rest] = stroke.map((point, i) => {
      const [x, y] = point.map((value, axis) => {
        const wobble = 0.12 * Math.sin(7 * hand + 3 * i + 2 * axis);
        return (0.47 + (value + wobble) * (0.15 + 0.03 * hand)) * box.width;
      });
      return { x: box.x + x, y: box.y + y };
    });
    if (touch) {
      const send = (type, ...touchPoints) =>
        touch.send('Input.dispatchTouchEvent', { type, touchPoints });
      await send('touchStart', first);
      for (const point of rest) await send('touchMove', point);
      await send('touchEnd');
    } else {
      await page.mouse.move(first.x, first.y);
      await page.mouse.down();
      for (const { x, y } of rest) await page.mouse.move(x, y);
      await page.mouse.up();
    }
  }
}

for (const [device, options] of Object.entries(DEVICES)) {
  test(`the page learns from what is drawn on a ${device}`, async (t) => {
    const [server, browser] = await Promise.all([serve(BUILD), launch()]);
    t.after(() => Promise.all([browser.close(), server.close()]));
    const [url, context] = [`${server.url}demo/`, await browser.newContext(options)];
    const page = await context.newPage();
    page.setDefaultTimeout(60_000);
    const faults = [];
    page.on('pageerror', (error) => faults.push(error));
    context.on('request', (request) => request.url().startsWith(url) || faults.push(request.url()));
    const touch = options.hasTouch && (await context.newCDPSession(page));
    const press = (locator) => (touch ? locator.tap() : locator.click());
    const button = (name) => page.getByRole('button', { name, exact: true });
    const screenshot = (moment) =>
      page.screenshot({ path: `${BUILD}/screenshots/${device}-${moment}.png`, fullPage: true });
    const recognises = async (hand) => {
      await page.getByText('Trained. Draw').waitFor();
      for (const [name, strokes] of SYMBOLS) {
        if (await button('Clear').isVisible()) await press(button('Clear'));
        await draw(page, strokes, hand, touch);
        await page.locator('#guess', { hasText: `${name} · ` }).waitFor();
      }
    };

    await page.goto(url);
    await screenshot('empty');
    assert.ok(await button('Train').isDisabled());
    await press(button('Another symbol'));
    for (const [label, [name, strokes]] of SYMBOLS.entries()) {
      await page.getByLabel('Name of the symbol').nth(label).fill(name);
      for (const hand of [0, 1, 2]) {
        await draw(page, strokes, hand, touch);
        await press(button('Add').nth(label));
      }
    }
    await press(button('Train'));
    await recognises(3);
    assert.ok(Number(await page.textContent('#loss output')) < 0.3);
    assert.ok(Number.parseInt(await page.textContent('#accuracy output'), 10) > 85);
    await screenshot('trained');

    await page.reload();
    await recognises(4);
    assert.equal(await button('Remove this example').count(), 9);
    assert.equal(await page.locator('img').count(), 0);
    const width = await page.evaluate(() => document.documentElement.scrollWidth);
    assert.equal(width, options.viewport.width);

    const [download] = await Promise.all([
      page.waitForEvent('download'),
      press(button('Download checkpoint')),
    ]);
    const read = (name) => readFile(`${BUILD}/demo/artifacts/${name}`);
    const weights = async (checkpoint) =>
      (await (await TrainingSession.create({ read, checkpoint })).getContiguousParameters()).data;
    assert.notDeepEqual(await weights(await readFile(await download.path())), await weights());

    await press(button('Remove this example').first());
    await page.getByText('Train again').waitFor();
    page.once('dialog', (dialog) => dialog.accept());
    await press(button('Start over'));
    await page.reload();
    await page.getByText('at least two symbols').waitFor();
    assert.deepEqual(faults, []);
  });
}
