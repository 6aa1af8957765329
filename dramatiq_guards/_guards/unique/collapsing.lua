-- The screen of a unique key: whether a message that a worker has in hand runs, waits or gives way.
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

-- A worker then takes it, and has it screened again.
local function wake_waiter(key, pending)
  local waiters = require('waiters')
  local waiter = pending.waiter and waiters.find(pending.waiter)
  if waiter and waiter.state ~= 'taken' then
    waiters.clear(waiter)
    waiters.sleep(waiter, key, now)
  end
end

-- When the debounce ends, and whether that is because it has lasted as long as it may.
local function debounce_end(record, screening)
  local pending, since = record.pending, screening.send.since
  -- These are in the future only if the store's clock has stepped back.
  record.quiet_from = math.min(math.max(record.quiet_from or 0, since), now)
  local first = math.min(math.max(since, record.started or 0), now)
  pending.due_by = math.min(pending.due_by or request.NEVER, first + screening.max_wait)
  local quiet_at = record.quiet_from + screening.debounce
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

local function screen_numbered(record, screening, arrival)
  local key, send, newest = screening.key, screening.send, record.newest
  sends.close(record, send.era, screening.collapsed or 0)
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
  if screening.debounce then
    local ends, is_cut_short = debounce_end(record, screening)
    if ends > now then
      pending.awaited = is_cut_short and 0 or nil
      return 'sleep', ends
    end
  end
  -- During a run it has to wait anyway, and is screened again after that.
  if holders.count(states.of(key)) == 0 then return await_newer(record) end
end

-- The store was down at this send, so its place among the others is unknown and it neither gives way nor makes
-- another. It is probably newer than one that waits here, though, which is therefore let go first.
local function screen_unnumbered(record, screening)
  local wait, pending = screening.debounce, record.pending
  if pending then
    pending.awaited, pending.due_by, wait = 0, now, math.max(wait or 0, PATIENCE)
    if not pending.ticket then wake_waiter(screening.key, pending) end
  end
  if wait then return 'sleep', now + wait end
end

function collapsing.screen(screening, arrival, is_taken)
  local screen = screening.send and screen_numbered or (screening.unnumbered and not is_taken and screen_unnumbered)
  if not screen or states.of(screening.key).damaged then return nil end
  local verdict, wake_at = screen(sends.edit(screening.key), screening, arrival)
  sends.keep(screening.key)
  return verdict, wake_at
end

function collapsing.on_wait(screening, waiter)
  local record = sends.edit(screening.key)
  if screening.send then
    local pending = pending_of(record)
    pending.waiter = {id = waiter.id, origin = waiter.origin}
    if waiter.state ~= 'asleep' then pending.ticket = waiter.ticket end
  end
  if record.run and record.run.id == request.input.arrival.id then record.run.waiter = waiter.id end
  sends.keep(screening.key)
end

function collapsing.on_start(screening, arrival, token)
  local record = sends.edit(screening.key)
  record.run = {id = arrival.id, token = token, era = screening.send and screening.send.era}
  if screening.send then record.started, record.pending, record.burst_from = now, nil, nil end
  sends.keep(screening.key)
end

-- The lock is being freed. Whether a run that failed has another attempt is not known yet.
function collapsing.on_finish(claim, ending)
  if not states.of(claim.key).sends then return end
  local record = sends.edit(claim.key)
  local run = record.run
  if run and run.token == ending.token then
    if ending.ended_as == 'success' then
      sends.close(record, run.era, 1)
      record.run = nil
    else
      run.back_by = now + request.lease
    end
  end
  sends.keep(claim.key)
end

return collapsing
