-- The rate claim: every rule that shares one key.
local rate = {}

local function meter_of(rule)
  return rule.burst and bucket or window
end

local function counter_of(key, rule)
  local counters = state_of(key).counters
  local counter = counters and counters[rule.id]
  return counter and counter.ends > now and counter or nil
end

local function charge(key, rule, amount, warm_up)
  local state = edit_state(key)
  local counter = counter_of(key, rule) or {amount = 0, ends = 0}
  state.counters = state.counters or {}
  state.counters[rule.id] = counter
  -- Kept so that the state can be shown without the program's options.
  counter.count, counter.period = rule.count, rule.period
  counter.margin, counter.burst = rule.margin, rule.burst
  return meter_of(rule).charge(key, rule, counter, amount, warm_up or 0)
end

-- The quota reserved by messages that come before this one.
local function reserved_ahead(state, rule, place)
  local reserved = place.share > 0 and state.reserved
  local quota = reserved and reserved.quota[rule.id]
  if not quota then return 0 end
  local ahead = max(quota.sum * place.share, quota.largest)
  -- A delay queue returns messages out of order. Those of one window may swap equal places.
  local swaps = place.returned and quota.largest <= rule.cost
  if swaps and ahead + rule.cost <= (rule.burst or rule.count) + EPSILON then return 0 end
  return ahead
end

function rate.ready_at(claim, state, place)
  local at = now
  for _, rule in ipairs(claim.rules) do
    local wanted = rule.cost + reserved_ahead(state, rule, place)
    -- Bookings leave room for the delay queue's lateness, or each late start would bump the next.
    local slack = place.books and min(rule.period * 0.08, 1000) or 0
    at = max(at, meter_of(rule).room_at(claim.key, rule, counter_of(claim.key, rule), wanted, slack))
  end
  return at
end

function rate.take(claim, receipts)
  -- The first requests on an idle key must open their connections, so they count as a little later.
  local warm_up = not request.ticket and request.warm_up
  for _, rule in ipairs(claim.rules) do
    receipts[#receipts + 1] = charge(claim.key, rule, rule.cost, warm_up)
  end
end
