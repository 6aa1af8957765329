-- Decides whether a unique key's message runs, waits or gives way.
--
-- A message gives way only to a newer one that has reached a worker. It adds these fields to sends.lua's:
--   newest    the `number` and `era` of the message that makes the next run, or made the last. `asked` is when it
--             last asked to start. `requeued` and `patient_until` say how it has waited
--   highest   what `newest` was before a delayed send with a lower number took its place
--   pending   what the next run keeps while newer messages replace older ones:
--               waiter    the `id` and `origin` of the one that waits in the store
--               ticket    its place in line
--               own       its own priority
--               priority  the most urgent priority of those that have given way
--               due_by    when it stops waiting for a quiet period
--               awaited   the number that it waits for. Later sends do not move it, so endless ones cannot starve it
local holders = require('holders')
local request = require('request')
local sends = require('sends')
local states = require('states')

local now, NEVER = request.now, request.NEVER
local collapsing = {}

-- A message that its queue has passed may still be in another worker's prefetch, or in its sender's hands.
local PATIENCE = 1000

-- Numbers of different series may come from different clocks. All that is sure is that the present series is the last.
local function outdates(record, one, other)
  return one and one.number > other.number and (one.era == other.era or one.era == record.era)
end

-- Whether a newer message's run will do for this send. One that started before the send was due will not.
local function stands_for(record, newer, send)
  if not outdates(record, newer, send) then return false end
  -- A number holds the time of its send, so this is a send that was due at once, whatever the clock has done since.
  if not send.again and require('ranks').ticket_at(send.since) < send.number then return true end
  return (newer.asked or record.started or 0) >= send.since or (newer == record.newest and sends.next_waiter(record))
end

local function pending_of(record)
  -- A waiter that was purged leaves nothing to its successor.
  if not record.pending or (record.pending.waiter and not sends.next_waiter(record)) then record.pending = {} end
  return record.pending
end

-- Returns whether that makes the next run more urgent than it was.
local function pass_on(pending, priority)
  local was = math.min(pending.priority or NEVER, pending.own or NEVER)
  pending.priority = math.min(pending.priority or NEVER, priority)
  return priority < was
end

local function give_way(record, unique, arrival, needs)
  local key, run = unique.key, record.run
  sends.close(record, unique.send.era)
  if run and run.id == arrival.id and not holders.find(key, run.token) then record.run = nil end
  if record.pending and pass_on(record.pending, needs.priority) and record.pending.ticket then
    sends.wake(key, sends.next_waiter(record))
  end
  return 'collapsed'
end

local function become_newest(record, key, send)
  local pending, newest = record.pending, record.newest
  if outdates(record, send, newest or send) then
    -- The older one is not removed here, because it must end through Dramatiq's hooks.
    sends.wake(key, sends.next_waiter(record))
    if pending.own then pass_on(pending, pending.own) end
  elseif outdates(record, newest, send) and not outdates(record, record.highest, newest) then
    record.highest = newest
  end
  if record.highest and not outdates(record, record.highest, send) then record.highest = nil end
  record.newest = {number = send.number, era = send.era}
end

-- When the debounce ends, and whether that is because it has lasted as long as it may.
local function debounce_end(record, unique)
  local pending, since = record.pending, unique.send.since
  -- These are in the future only if the store's clock has stepped back.
  record.quiet_from = math.min(math.max(record.quiet_from or 0, since), now)
  local first = math.min(math.max(since, record.started or 0), now)
  pending.due_by = math.min(pending.due_by or NEVER, first + unique.max_wait)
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
  -- The awaited one has been and gone. The trip was for other delayed sends that came due with this one.
  if record.highest and record.highest.number >= pending.awaited then return nil end
  newest.patient_until = math.min(newest.patient_until or NEVER, now + PATIENCE)
  if newest.patient_until > now then return 'sleep', newest.patient_until end
end

-- Whether it is a message that others may give way to. For one that is not, the key is only a lock.
local function may_replace(record, send)
  if not send or send.again then return false end
  local newest = record.newest
  -- If there is no telling which is newer, both run.
  return not newest or send.era == newest.era or send.era == record.era or outdates(record, newest, send)
end

local function decide_numbered(record, unique, arrival, needs)
  local key, send = unique.key, unique.send
  sends.close(record, send.era, unique.replaces or 0)
  if stands_for(record, record.newest, send) or stands_for(record, record.highest, send) then
    return give_way(record, unique, arrival, needs)
  end
  if not may_replace(record, send) then return nil end
  local pending = pending_of(record)
  if not record.newest or record.newest.number ~= send.number then become_newest(record, key, send) end
  -- A worker whose clock is ahead delivers a delayed message early.
  record.newest.asked = math.max(now, send.since)
  pending.waiter, pending.own = nil, needs.priority
  if pending.ticket then arrival.ticket = math.min(pending.ticket, arrival.ticket or NEVER) end
  if (pending.priority or NEVER) < needs.priority then arrival.priority = pending.priority end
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
    if not pending.ticket then sends.wake(unique.key, sends.next_waiter(record)) end
  end
  if wait then return 'sleep', now + wait end
end

-- Comes before a message's claims, each time that it asks to start. Returns nothing to let it go on; 'collapsed';
-- 'requeue'; or 'sleep' and until when. A message that replaces others gets their place in line as `arrival.ticket`,
-- and their priority as `arrival.priority` if that is more urgent than its own.
function collapsing.decide(unique, arrival, needs, is_taken)
  local decide = unique.send and decide_numbered or (unique.unnumbered and not is_taken and decide_unnumbered)
  if not decide or states.of(unique.key).damaged then return nil end
  local answer, wake_at = decide(sends.edit(unique.key), unique, arrival, needs)
  sends.keep(unique.key)
  return answer, wake_at
end

function collapsing.on_wait(unique, arrival, waiter)
  local record, names = sends.edit(unique.key), {id = arrival.id, origin = arrival.origin}
  if sends.is_newest(record, unique.send) then
    local pending = pending_of(record)
    pending.waiter = names
    if waiter.state ~= 'asleep' then pending.ticket = waiter.ticket end
  end
  if record.run and record.run.id == arrival.id then record.run.waits_as = names end
  sends.keep(unique.key)
end

function collapsing.on_start(unique, arrival, token)
  local record = sends.edit(unique.key)
  record.run = {id = arrival.id, token = token, era = unique.send and unique.send.era}
  if sends.is_newest(record, unique.send) then record.started, record.pending, record.burst_from = now, nil, nil end
  sends.keep(unique.key)
end

-- The lock is being freed. Whether a run that failed has another attempt is not known yet.
function collapsing.on_finish(key, ending)
  if not states.of(key).sends then return end
  local record = sends.edit(key)
  local run = record.run
  if run and run.token == ending.token then
    if ending.ended_as == 'success' then
      sends.close(record, run.era)
      record.run = nil
    else
      run.back_by = now + request.lease
    end
  end
  sends.keep(key)
end

return collapsing
