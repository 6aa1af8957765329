-- What a service says is left of its quotas. It holds starts back, on top of the limits in the code.
--
-- The state's `observed` has a record for each quota, from the response to the latest start:
--   name, unit, rule  the service's name for the quota, and the rule whose costs count against it
--   left, limit       what the response said
--   resets_in, ends   how soon it said the quota resets, and when we take it to
--   started, total    when that call started, and the rule's total with it (see rate.lua)
--   took              how long the call took
--   ceiling           how high the rule's total may go until `ends`
--   refill, span      what may start after `ends`, and for how long that holds if no response comes
--   others            what other clients have used lately
--   growth            how far the reset has moved away while the quota was being spent
local request = require('request')
local states = require('states')

local now = request.now
local EPSILON = 1e-9
local MOST_RECORDS = 16
-- Services round their resets to this.
local SECOND = 1000
local observed = {}

local function total_of(state, id)
  return state.totals and state.totals[id] or 0
end

-- The records in force. After a reset, no more than the refill may start before the service has answered.
local function records_of(state)
  local records = state.observed or {}
  for id, record in pairs(records) do
    if record.ends <= now and record.refill then
      record.ceiling, record.ends = total_of(state, record.rule) + record.refill, record.ends + record.span
      record.refill, record.has_reset = nil, true
    end
    if record.ends <= now then records[id] = nil end
  end
  if not next(records) then state.observed = nil end
  return records
end

-- When `wanted` more will fit under a rule.
function observed.room_at(state, id, wanted)
  local at = now
  for _, record in pairs(records_of(state)) do
    if record.rule == id and total_of(state, id) + wanted > record.ceiling + EPSILON then
      at = math.max(at, record.ends)
    end
  end
  return at
end

-- When a response may next say more, if calls are still on their way.
function observed.news_at(state)
  local at = request.NEVER
  for _, record in pairs(records_of(state)) do
    if total_of(state, record.rule) > record.total and now < record.started + 3 * record.took then
      at = math.min(at, now + math.max(record.took / 2, 10))
    end
  end
  return math.ceil(at)
end

-- What has gone since the last response, beyond our own starts, went to other clients. They go on while our calls are
-- on their way, so half as much again as they use in that time is left for them.
local function kept_for_others(new, last, in_flight)
  local memory, gap = math.max(3 * new.took, 250), new.started - last.started
  local used = last.has_reset and 0 or (last.left - new.left) - (new.total - last.total)
  -- Calls reach the service out of order, so `used` may be negative. The next response then makes up for it.
  new.others = math.max(last.others * math.exp(-gap / memory) + used * memory / math.max(gap, memory), -in_flight)
  return math.floor(1.5 * math.max(new.others, 0) / memory * new.took + 0.5)
end

-- A quota that refills steadily gives the time until it is full, which grows as it is spent. A window's only shrinks.
local function refills_steadily(new, last)
  new.growth = last.growth
  if new.left < last.left and not last.has_reset then
    new.growth = math.max(0, math.min(last.growth + math.min(new.resets_in - last.resets_in, SECOND), 3 * SECOND))
  end
  return new.growth > SECOND
end

local function is_older(new, last)
  return new.started < last.started or (new.started == last.started and new.total < last.total)
end

-- Takes in what a response says of one quota. Returns whether that may have made room.
function observed.read(reading, started)
  local state, id = states.edit(reading.key), reading.rule .. ' ' .. reading.name
  local records, total, count = records_of(state), total_of(state, reading.rule), 0
  local last, resets_in = records[id], math.ceil(reading.resets_in * SECOND)
  for _ in pairs(records) do count = count + 1 end
  local new = {
    name = reading.name, unit = reading.unit, rule = reading.rule, left = reading.left, limit = reading.limit,
    resets_in = resets_in, ends = now + resets_in, refill = reading.limit, span = resets_in, others = 0, growth = 0,
    -- The total starts again if the key has been idle or reset since the call started.
    started = started, total = math.min(reading.total, total), took = math.max(now - started, 0),
  }
  if (last and is_older(new, last)) or (not last and count >= MOST_RECORDS) then return false end
  new.ceiling = new.total + new.left
  if last then
    new.span = math.max(last.span, resets_in)
    new.ceiling = new.ceiling - kept_for_others(new, last, total - last.total)
    if refills_steadily(new, last) and new.limit then
      -- Once it is full, what flows in is lost. So we come back halfway, and count on half of what has come by then.
      new.ends, new.refill = now + math.ceil(resets_in / 2), new.left + (new.limit - new.left) / 4
      -- What stays in it is not lost, so a little can be kept for calls that this one has overtaken.
      new.ceiling = new.ceiling - math.floor(new.limit / 20)
    end
  end
  records[id], state.observed = new, records
  state.remembered = math.max(state.remembered or 0, new.ends + new.span)
  return last and (new.ceiling > last.ceiling or new.ends < last.ends)
end

-- A start has cost `extra` more than its estimate, which the totals do not show.
function observed.correct(state, change, extra)
  for _, record in pairs(records_of(state)) do
    if record.rule == change.rule.id then
      record.others = record.others - extra
      if change.total > record.total then record.ceiling = record.ceiling - extra end
    end
  end
end

-- For operators: each quota's name and unit, the service's limit, what may still start, and how soon that ends.
function observed.of(key)
  local state, rows = states.of(key), {}
  for _, record in pairs(records_of(state)) do
    local left = math.max(0, record.ceiling - total_of(state, record.rule))
    rows[#rows + 1] = {
      name = record.name, unit = record.unit, limit = record.limit, left = left, resets_in = record.ends - now,
      rule = record.rule,
    }
  end
  table.sort(rows, function(first, second) return first.name < second.name end)
  return rows
end

return observed
