-- The state of some keys, for operators. It saves nothing, so that it also works on a Redis that is full.
-- Input:  keys, idle_too
-- Reply:  rows, one for each key that is active (see KeyState in operator_replies.py)
local circuit = require('circuit')
local claims = require('claims')
local forecast = require('forecast')
local holders = require('holders')
local lines = require('lines')
local overrides = require('overrides')
local pools = require('pools')
local ranks = require('ranks')
local rate = require('rate')
local records = require('records')
local reply = require('reply')
local request = require('request')
local states = require('states')

local now, input = request.now, request.input

-- The oldest waiter is looked for among so many priorities, and so many entries of each.
local MOST_BANDS, MOST_ENTRIES = 5, 10

-- The counters that still count. Each has the fields of its last rule, so it can stand for that rule.
local function rules_of(key, state)
  local rules = {}
  for id, counter in pairs(state.counters or {}) do
    if counter.ends > now and id ~= circuit.RUNS then
      rules[#rules + 1] = require('overridden').rule_of(key, id, counter)
    end
  end
  return rules
end

local function quotas_of(key, state)
  local quotas = rules_of(key, state)
  for index, counter in ipairs(quotas) do
    local meter, rule = rate.meter_of(counter), overrides.rule(key, counter)
    quotas[index] = {
      used = meter.used(key, rule, counter),
      count = rule.count,
      period = rule.period,
      burst = counter.burst,
      resets_in = counter.resets and meter.next_reset(counter) - now,
      original = (rule.count ~= counter.count or rule.period ~= counter.period)
        and {counter.count, counter.period} or nil,
    }
  end
  return reply.list(quotas)
end

local function add_override(row)
  local record = overrides.on(row.key)[1]
  if not record then return end
  row.override = {key = record.key, value = record.value, original = record.original}
  row.override.ends_in = record.ends and record.ends - now
  row.limit, row.original_limit = overrides.limit(row.key, row.limit), row.limit
end

local function add_pause(row)
  local ends = claims.paused_until(row.key)
  if ends <= now then return end
  row.paused, row.paused_for = true, forecast.time_until(ends)
  row.paused_by = ends == overrides.on(row.key).paused and overrides.scope_of(row.key) or row.key
end

local function add_circuit(row, state)
  row.runs, row.restart_limit = circuit.counted(row.key, circuit.RUNS), circuit.restart_limit(state)
  if not state.open_until then return end
  local opening = state.opening
  row.open_for = math.max(0, state.open_until - now)
  row.opening = opening and {age = math.max(0, now - opening.since), actor = opening.actor, error = opening.error}
end

-- Priorities and turns put younger waiters in front of older ones.
local function oldest_ticket(key, address)
  local oldest, start = request.NEVER, '-'
  for _ = 1, MOST_BANDS do
    local entries = redis.call('ZRANGEBYLEX', lines.part_of(key, address), start, '+', 'LIMIT', 0, MOST_ENTRIES)
    for _, entry in ipairs(entries) do oldest = math.min(oldest, ranks.ticket_in(entry)) end
    if #entries < MOST_ENTRIES then break end
    -- A colon sorts after every digit, so this passes over the rest of the band.
    start = '(' .. ranks.band_in(entries[MOST_ENTRIES]) .. ':'
  end
  return oldest
end

-- Whether this entry is a waiter that would find no room at the lock even with no holders.
local function has_limit_of_0(entry, key)
  local mark, id = lines.parse(entry)
  local waiter = mark == lines.WAITER and records.waiters.get(id)
  for _, claim in ipairs(waiter and waiter.locks or {}) do
    if claim.key == key and overrides.limit(key, claim.limit) == 0 then return true end
  end
end

-- Those that wait are taken to cost what the first of them does.
local function cost_on(key, rule_id)
  local _, entry = next(lines.heads(key))
  local lane = entry and records.lanes.get(select(2, lines.parse(entry)))
  for _, claim in ipairs(lane and lane.claims or {}) do
    for _, rule in ipairs(claim.key == key and claim.rules or {}) do
      if rule.id == rule_id then return rule.cost end
    end
  end
  return 1
end

-- A claim like that of the key's last start, if the end of its line can be told from that.
local function last_claim(row, state)
  if state.limit then return {kind = 'lock', key = row.key, limit = state.limit} end
  if not string.find(row.key, '^rate:') or not (row.quotas or row.paused) then return nil end
  local rules = rules_of(row.key, state)
  for _, rule in ipairs(rules) do rule.cost = cost_on(row.key, rule.id) end
  return {kind = 'rate', key = row.key, rules = rules}
end

local function add_line(row, state)
  local unserved = {}
  for address, entry in pairs(lines.heads(row.key)) do
    local ticket = row.waiting == 1 and ranks.ticket_in(entry) or oldest_ticket(row.key, address)
    row.oldest = math.max(row.oldest or 0, ranks.waited_since(ticket))
    row.admits_none = row.admits_none or has_limit_of_0(entry, row.key)
    unserved[#unserved + 1] = pools.unserved_route(address)
  end
  row.unserved = reply.list(unserved)
  local claim = last_claim(row, state)
  row.drains_in = claim and forecast.time_until(forecast.start_of(claim, row.waiting))
end

local function describe(key, state, waiting)
  local row = {key = key, quotas = quotas_of(key, state), limit = state.limit, damaged = state.damaged}
  row.holders = state.holders and holders.count(state)
  add_override(row)
  add_pause(row)
  if string.find(key, '^circuit:') then add_circuit(row, state) end
  if waiting > 0 then
    row.waiting = waiting
    add_line(row, state)
  end
  return row
end

local rows = {}
for _, key in ipairs(input.keys) do
  local state, waiting = states.of(key), records.counted(records.BY_KEY, key)
  local is_active = waiting > 0 or next(state) or (overrides.on(key)[1] or {}).key == key
  if input.idle_too or is_active then rows[#rows + 1] = describe(key, state, waiting) end
end
return cjson.encode({rows = reply.list(rows)})
