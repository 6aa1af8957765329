-- Decides for a unique key whether a message runs, waits or gives way.
--
-- A message gives way only to a newer one that has reached a worker. It adds these fields to sends.lua's:
--   newest    the `number` and `era` of the newest such message. `requeued` and `patient_until` say how it has waited
--   pending   what the next run keeps while newer messages replace older ones:
--               waiter    the `id` and `origin` of the one that waits in the store
--               ticket    its place in line
--               due_by    when it stops waiting for a quiet period
--               awaited   the number that it waits for. Later sends do not move it, so endless ones cannot starve it
local holders = require('holders')
local request = require('request')
local sends = require('sends')
local states = require('states')

local now = request.now
local collapsing = {}

-- A message that its queue has passed may still be in another worker's prefetch, or in its sender's hands.
local PATIENCE = 1000

-- Numbers of different eras may come from different clocks. All that is sure is that the present era is the last.
local function outdates(record, one, other)
  return one.number > other.number and (one.era == other.era or one.era == record.era)
end

local function pending_of(record)
  local known = record.pending and record.pending.waiter
  -- A waiter that was purged leaves nothing to its successor.
  if not record.pending or (known and not require('waiters').find(known)) then record.pending = {} end
  return record.pending
end

-- A worker then takes it, and asks again.
local function wake_waiter(key, pending)
  local waiters = require('waiters')
  local waiter = pending.waiter and waiters.find(pending.waiter)
  if waiter and waiter.state ~= 'taken' then waiters.wake(waiter, key) end
end

-- When the debounce ends, and whether that is because it has lasted as long as it may.
local function debounce_end(record, unique)
  local pending, since = record.pending, unique.send.since
  -- These are in the future only if the store's clock has stepped back.
  record.quiet_from = math.min(math.max(record.quiet_from or 0, since), now)
  local first = math.min(math.max(since, record.started or 0), now)
  pending.due_by = math.min(pending.due_by or request.NEVER, first + unique.max_wait)
  local quiet_at = record.quiet_from + unique.debounce
  return math.min(quiet_at, pending.due_by), pending.due_by < quiet_at
end

-- A newer send may be further back in the queue, or may never have reached it. Queues keep their order, so
-- a message that goes to the back of its own and returns has given that send its chance.
local function await_newer(record)
  local pending, newest = record.pending, record.newest
  local latest = record.last and (record.last_due <= now and record.last or record.prompt)
  if not pending.awaited and latest and latest > newest.number then pending.awaited = latest end
  if newest.number >= (pending.awaited or 0) then return nil end
  if not newest.requeued then
    newest.requeued = true
    return 'requeue'
  end
  newest.patient_until = math.min(newest.patient_until or request.NEVER, now + PATIENCE)
  if newest.patient_until > now then return 'sleep', newest.patient_until end
end

local function decide_numbered(record, unique, arrival)
  local key, send, newest = unique.key, unique.send, record.newest
  if newest and outdates(record, newest, send) then
    sends.close(record, send.era, 1)
    if record.run and record.run.id == arrival.id and not holders.find(key, record.run.token) then record.run = nil end
    return 'collapsed'
  end
  local pending = pending_of(record)
  if newest and outdates(record, send, newest) then
    -- It is not removed here, because it must end through Dramatiq's hooks.
    wake_waiter(key, pending)
  elseif newest and send.era ~= newest.era and send.era ~= record.era then
    -- There is no telling which is newer, so both run.
    return nil
  end
  if not newest or newest.number ~= send.number then record.newest = {number = send.number, era = send.era} end
  pending.waiter = nil
  if pending.ticket then arrival.ticket = math.min(pending.ticket, arrival.ticket or request.NEVER) end
  if unique.debounce then
    local ends, is_cut_short = debounce_end(record, unique)
    if ends > now then
      pending.awaited = is_cut_short and 0 or nil
      return 'sleep', ends
    end
  end
  -- During a run it has to wait anyway, and asks again after that.
  if holders.count(states.of(key)) == 0 then return await_newer(record) end
end

-- The store was down at this send, so its place among the others is unknown and it neither gives way nor makes
-- another. It is probably newer than one that waits here, though, which is therefore let go first.
local function decide_unnumbered(record, unique)
  local wait, pending = unique.debounce, record.pending
  if pending then
    pending.awaited, pending.due_by, wait = 0, now, math.max(wait or 0, PATIENCE)
    if not pending.ticket then wake_waiter(unique.key, pending) end
  end
  if wait then return 'sleep', now + wait end
end

-- Comes before a message's claims, each time that it asks to start. Returns nothing to let it go on; 'collapsed';
-- 'requeue'; or 'sleep' and until when. A message that replaces another gets that one's `arrival.ticket`.
function collapsing.decide(unique, arrival, needs, is_taken)
  local decide = unique.send and decide_numbered or (unique.unnumbered and not is_taken and decide_unnumbered)
  if not decide or states.of(unique.key).damaged then return nil end
  local answer, wake_at = decide(sends.edit(unique.key), unique, arrival, needs)
  sends.keep(unique.key)
  return answer, wake_at
end

function collapsing.on_wait(unique, arrival, waiter)
  local record = sends.edit(unique.key)
  if unique.send then
    local pending = pending_of(record)
    pending.waiter = {id = waiter.id, origin = waiter.origin}
    if waiter.state ~= 'asleep' then pending.ticket = waiter.ticket end
  end
  if record.run and record.run.id == arrival.id then record.run.waiter = waiter.id end
  sends.keep(unique.key)
end

function collapsing.on_start(unique, arrival, token)
  local record = sends.edit(unique.key)
  record.run = {id = arrival.id, token = token, era = unique.send and unique.send.era}
  if unique.send then record.started, record.pending, record.burst_from = now, nil, nil end
  sends.keep(unique.key)
end

-- The lock is being freed. Whether a run that failed has another attempt is not known yet.
function collapsing.on_finish(key, ending)
  if not states.of(key).sends then return end
  local record = sends.edit(key)
  local run = record.run
  if run and run.token == ending.token then
    if ending.ended_as == 'success' then
      sends.close(record, run.era, 1)
      record.run = nil
    else
      run.back_by = now + request.lease
    end
  end
  sends.keep(key)
end

return collapsing
